"""Works out, for one module call, its device, the wrapper around it and the user's line."""

import itertools
import math
import sys
import threading
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.internals import is_replica, own_buffers, own_parameters, submodules, uncompiled
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import callers
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord, Wrappers
from gpuwatch.capture.modules.replica_errors import ReplicaErrors
from gpuwatch.capture.modules.tree import ModuleRecord, ModuleTree
from gpuwatch.capture.torch_access.tensor_info import device_of, named_tensors, shape_of
from gpuwatch.recording.facts import NONE, OTHER_DEVICE, CallSite, Handoff

_MAX_SITES, _MAX_HANDOFFS = 60_000, 1000
_IN_UNKNOWN_WRAPPER = -2


class Scope(NamedTuple):
    """What a call passes on to the calls inside it."""

    stack: int
    wrapper: int = NONE
    replica_device: int | None = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scopes: dict[int, Scope] = {}  # by the id of a call's frame
        self.previous: tuple[int, int, Scope] | None = None  # the last working call on a GPU: site, device, scope


class CallSites:
    def __init__(self, recorder: Recorder, tree: ModuleTree, wrappers: Wrappers, errors: ReplicaErrors) -> None:
        self._recorder, self._stacks, self._tree = recorder, recorder.stacks, tree
        self._wrappers, self._replica_errors = wrappers, errors
        internals.require_module_call()
        self._module_call, self._replica_thread = internals.MODULE_CALL.value.__code__, internals.replica_thread_code()
        wrapper_forwards = DataParallel.forward.__code__, DistributedDataParallel.forward.__code__
        self._boundaries = frozenset(map(id, (self._module_call, self._replica_thread, *wrapper_forwards)))
        self._backward_pass_id, self._tracing_state = internals.BACKWARD_PASS_ID.value, internals.TRACING_STATE.value
        self._thread = _PerThread()
        self._numbers = itertools.count()
        self._outermost: dict[int, tuple[CallSite, int]] = {}  # with the number of their observed calls
        self._handoffs: set[tuple[int, int, bool]] = set()
        self.sites = self.modules = 0  # seen so far
        self.seen: deque[tuple[int, float]] = deque()  # site and work

    def is_being_traced(self) -> bool:
        """Under TorchScript's tracer or torch.export, tensors are not real and reading them would be traced."""
        return self._tracing_state() is not None or torch.compiler.is_compiling()

    def forget_frames(self) -> None:
        """While the hook was off, a frame's id may have passed to another call."""
        self._thread = _PerThread()

    def observe(self, module: nn.Module) -> ModuleRecord | None:
        """Returns the module's record if this is an outermost call."""
        # Activation checkpointing runs forward again during backward. That is outside the wrapper, but no fault.
        if self._backward_pass_id() != -1 or self.is_being_traced():
            return None
        frame: Any = sys._getframe(2)
        while frame and frame.f_code is not self._module_call:
            frame = frame.f_back
        if frame is None:
            return None
        record, thread = self._tree.record_of(module), self._thread
        enclosing = self._enclosing(frame, module)
        scope = thread.scopes[id(frame)] = enclosing or Scope(self._stacks.of(frame))
        args, kwargs = internals.call_arguments(frame)
        data = args[0] if args else None
        if not isinstance(data, Tensor):
            data = next((tensor for _, tensor in named_tensors((args, kwargs))), None)
        weights = _weights(module)
        device = _device(data, weights, scope)
        if weights is not None and scope.replica_device is not None and not is_replica(module):
            self._check_uncopied(module, frame, device_of(weights), scope.replica_device)

        wrapper = None if scope.wrapper != NONE else self._wrapper_around(module, record)
        bypassed, dropped = (wrapper.fact.id, wrapper.instance() is None) if wrapper else (NONE, False)
        key = device, scope.stack, enclosing is None, torch.is_grad_enabled(), scope.wrapper, bypassed, dropped
        site = record.sites.get(key)
        if site is None:
            if self.sites >= _MAX_SITES:
                return None
            self.modules += not record.sites
            site = record.sites[key] = self._new_site(record, key, data)
        work = _work(module, record, data)
        self.seen.append((site, work))
        if enclosing is None and data is not None:
            self._note_input(site, data)
        if work and device >= 0 and scope.replica_device is None:
            if thread.previous and thread.previous[1] != device:
                self._hand_off(thread.previous, site, scope, data)
            thread.previous = site, device, scope
        return None if enclosing else record

    def _wrapper_around(self, module: nn.Module, record: ModuleRecord) -> WrapperRecord | None:
        """Looks inside a compiled module, because torch.compile(model.module) bypasses a wrapper too."""
        if record.wrapper_id == NONE and (original := uncompiled(module)) is not None:
            record = self._tree.record_of(original)
        return self._wrappers.around(record)

    def _new_site(self, record: ModuleRecord, key: tuple[Any, ...], data: Tensor | None) -> int:
        fields = ("device", "stack", "outermost", "grad", "wrapper", "bypassed", "dropped")
        shape = None if data is None else shape_of(data)
        details = dict(zip(fields, key, strict=True))
        site = CallSite(id=next(self._numbers), module=record.fact.id, shape=shape, **details)
        self._recorder.add(site)
        if site.outermost:
            self._outermost[site.id] = site, 0
        self.sites += 1
        return site.id

    def _note_input(self, number: int, data: Tensor) -> None:
        """A rank whose inputs are larger than the others' is slower on its GPU."""
        site, calls = self._outermost[number]
        self._outermost[number] = site, calls + 1
        if change := (math.prod(shape_of(data) or [0]) - site.mean_input_size) / (calls + 1):
            site.mean_input_size += change
            self._recorder.update(site)

    def _enclosing(self, frame: FrameType, module: nn.Module) -> Scope | None:
        # Only torch's own frames are asked for their locals: asking the user's would keep its tensors alive.
        outer = frame.f_back
        while outer and id(outer.f_code) not in self._boundaries:
            outer = outer.f_back
        if outer is None:
            return None
        if outer.f_code is self._replica_thread:
            record = self._wrappers.replicating.get(self._tree.record_of(module).fact.id)
            stack, wrapper = (record.latest_stack, record.fact.id) if record else (NONE, _IN_UNKNOWN_WRAPPER)
            return Scope(stack, wrapper, torch.cuda.current_device())
        if outer.f_code is self._module_call and (scope := self._thread.scopes.get(id(outer))):
            return scope
        owner = outer.f_locals["self"]
        scope = self._enclosing(outer, owner) or Scope(self._stacks.of(outer))
        if outer.f_code is self._module_call:
            self._thread.scopes[id(outer)] = scope
            return scope
        return scope if is_replica(owner) else scope._replace(wrapper=self._wrappers.of(owner).fact.id)

    def _check_uncopied(self, module: nn.Module, frame: FrameType, device: int, replica_device: int) -> None:
        if device >= 0 and device != replica_device:
            outer = (each.f_locals["self"] for each in callers(frame.f_back) if each.f_code is self._module_call)
            self._replica_errors.uncopied_layer(module, list(filter(is_replica, outer)), replica_device)

    def _hand_off(self, previous: tuple[int, int, Scope], site: int, scope: Scope, data: Tensor | None) -> None:
        source, source_device, source_scope = previous
        if data is None:
            return
        if torch.is_grad_enabled():
            dependent = data.grad_fn is not None or (device_of(data) == source_device and source_scope is scope)
        else:
            dependent = source_scope is scope
        if (source, site, dependent) not in self._handoffs and len(self._handoffs) < _MAX_HANDOFFS:
            self._handoffs.add((source, site, dependent))
            self._recorder.add(Handoff(source=source, target=site, dependent=dependent))


def _is_compiled(module: nn.Module) -> bool:
    """The calls inside such a module cannot be seen, so it counts as one layer."""
    return uncompiled(module) is not None or isinstance(module, torch.jit.ScriptModule)


def _weights(module: nn.Module) -> Tensor | None:
    if _is_compiled(module):
        return next(module.parameters(), None)
    for tensor in own_parameters(module).values() or own_buffers(module).values():
        if tensor is not None:
            return tensor
    return None


def _device(data: Tensor | None, weights: Tensor | None, scope: Scope) -> int:
    if scope.replica_device is not None:
        return scope.replica_device if data is None else device_of(data)
    # The weights decide, because with a device_map the input moves to them only after the hook.
    device = OTHER_DEVICE if weights is None else device_of(weights)
    return device if device >= 0 or data is None else device_of(data)


def _work(module: nn.Module, record: ModuleRecord, data: Tensor | None) -> float:
    """Estimates the size of the call, to compare it with other calls. A container does no work itself."""
    compiled = _is_compiled(module)
    if submodules(module) and not record.fact.parameter_bytes and not compiled:
        return 0.0
    shape = (data is not None and shape_of(data)) or [1]
    if compiled:
        return 1.0 + shape[0] * record.subtree_bytes / 4
    # A container's own parameter, such as a table of positions, is not multiplied with its input.
    return 1.0 + math.prod(shape) * (1 if len(submodules(module)) > 1 else record.work_per_element)
