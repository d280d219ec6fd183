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
from gpuwatch.capture.core.stack_table import StackTable
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord, Wrappers
from gpuwatch.capture.modules.replica_errors import ReplicaErrors
from gpuwatch.capture.modules.tree import ModuleRecord, ModuleTree
from gpuwatch.capture.torch_access.tensor_info import device_of, first_tensor, shape_of, tracing_check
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
    def __init__(
        self, recorder: Recorder, stacks: StackTable, tree: ModuleTree, wrappers: Wrappers, strays: ReplicaErrors
    ) -> None:
        self._recorder, self._stacks, self._tree = recorder, stacks, tree
        self._wrappers, self._strays = wrappers, strays
        internals.require_module_call()
        self._module_call, self._replica_thread = internals.MODULE_CALL.value.__code__, internals.replica_thread_code()
        wrapper_forwards = DataParallel.forward.__code__, DistributedDataParallel.forward.__code__
        self._boundaries = frozenset(map(id, (self._module_call, self._replica_thread, *wrapper_forwards)))
        self._backward_pass_id, self.is_being_traced = internals.BACKWARD_PASS_ID.value, tracing_check()
        self._thread = _PerThread()
        self._numbers = itertools.count()
        self._handoffs: set[tuple[int, int, bool]] = set()
        self.sites = self.modules = 0  # seen so far
        self.seen: deque[tuple[int, float]] = deque()  # site and work

    def forget_frames(self) -> None:
        """After a time unobserved, a frame's id may belong to another call."""
        self._thread = _PerThread()

    def observe(self, module: nn.Module) -> ModuleRecord | None:
        """Returns the module's record if this is an outermost call."""
        # Activation checkpointing runs forward again during backward, outside the wrapper and rightly so.
        if self._backward_pass_id() != -1 or self.is_being_traced():
            return None
        frame: Any = sys._getframe(2)
        while frame and frame.f_code is not self._module_call:
            frame = frame.f_back
        if frame is None:
            return None
        known, thread = self._tree.know(module), self._thread
        enclosing = self._enclosing(frame, module)
        scope = thread.scopes[id(frame)] = enclosing or Scope(self._stacks.of(frame))
        args, kwargs = internals.call_arguments(frame)
        data = args[0] if args and isinstance(args[0], Tensor) else first_tensor((args, kwargs))
        weights = _weights(module)
        device = _device(data, weights, scope)
        if weights is not None and scope.replica_device is not None and not is_replica(module):
            self._check_foreign(module, known, frame, device_of(weights), scope.replica_device)

        holder = None if scope.wrapper != NONE else known.holder or self._holder_of_original(module)
        bypassed, dropped = (holder.fact.id, holder.instance() is None) if holder else (NONE, False)
        key = device, scope.stack, enclosing is None, torch.is_grad_enabled(), scope.wrapper, bypassed, dropped
        site = known.sites.get(key)
        if site is None:
            if self.sites >= _MAX_SITES:
                return None
            self.modules += not known.sites
            site = known.sites[key] = self._new_site(known, key, data)
        work = _work(module, known, data)
        self.seen.append((site, work))
        if work and device >= 0 and scope.replica_device is None:
            if thread.previous and thread.previous[1] != device:
                self._hand_off(thread.previous, site, scope, data, device)
            thread.previous = site, device, scope
        return None if enclosing else known

    def _holder_of_original(self, module: nn.Module) -> WrapperRecord | None:
        """torch.compile(model.module) bypasses a wrapper too."""
        original = uncompiled(module)
        return None if original is None else self._tree.know(original).holder

    def _new_site(self, known: ModuleRecord, key: tuple[Any, ...], data: Tensor | None) -> int:
        fields = ("device", "stack", "outermost", "grad", "wrapper", "bypassed", "dropped")
        shape = None if data is None else shape_of(data)
        site = CallSite(
            id=next(self._numbers), module=known.fact.id, shape=shape, **dict(zip(fields, key, strict=True))
        )
        self._recorder.add(site)
        self.sites += 1
        return site.id

    def _enclosing(self, frame: FrameType, module: nn.Module) -> Scope | None:
        # Only torch's own frames are asked for their locals: asking the user's would keep its tensors alive.
        outer = frame.f_back
        while outer and id(outer.f_code) not in self._boundaries:
            outer = outer.f_back
        if outer is None:
            return None
        if outer.f_code is self._replica_thread:
            tracked = self._wrappers.replicating.get(self._tree.know(module).fact.id)
            stack, wrapper = (tracked.latest_stack, tracked.fact.id) if tracked else (NONE, _IN_UNKNOWN_WRAPPER)
            return Scope(stack, wrapper, torch.cuda.current_device())
        if outer.f_code is self._module_call and (scope := self._thread.scopes.get(id(outer))):
            return scope
        owner = outer.f_locals["self"]
        scope = self._enclosing(outer, owner) or Scope(self._stacks.of(outer))
        if outer.f_code is self._module_call:
            self._thread.scopes[id(outer)] = scope
            return scope
        return scope if is_replica(owner) else scope._replace(wrapper=self._wrappers.of(owner).fact.id)

    def _check_foreign(
        self, module: nn.Module, known: ModuleRecord, frame: Any, device: int, replica_device: int
    ) -> None:
        if device >= 0 and device != replica_device:
            callers = []
            while frame := frame.f_back:
                if frame.f_code is self._module_call:
                    callers.append(frame.f_locals["self"])
            self._strays.foreign_layer(module, known, list(filter(is_replica, callers)), replica_device)

    def _hand_off(
        self, previous: tuple[int, int, Scope], site: int, scope: Scope, data: Tensor | None, device: int
    ) -> None:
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
    """Its submodules' calls cannot be seen, so it stands for them."""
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
    # Weights first: with a device_map, the input is moved to them only after the hook.
    device = OTHER_DEVICE if weights is None else device_of(weights)
    return device if device >= 0 or data is None else device_of(data)


def _work(module: nn.Module, known: ModuleRecord, data: Tensor | None) -> float:
    """A rough size of the call, only ever compared with other calls'. A container does none of its own."""
    compiled = _is_compiled(module)
    if submodules(module) and not known.fact.parameter_bytes and not compiled:
        return 0.0
    shape = (data is not None and shape_of(data)) or [1]
    if compiled:
        return 1.0 + shape[0] * known.subtree_bytes / 4
    # A container's own parameter, such as a table of positions, is not multiplied with its input.
    return 1.0 + math.prod(shape) * (1 if len(submodules(module)) > 1 else known.work_per_element)
