"""Follows every DataParallel and DDP from its construction, and counts all its calls."""

import inspect
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.internals import is_replica
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import StackTable
from gpuwatch.capture.core.weak_registry import WeakRegistry
from gpuwatch.capture.modules.tree import ModuleTree
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import bytes_of, device_of, named_tensors, shape_of
from gpuwatch.ranges import to_ranges
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Argument, Split, Wrapper

_MAX_SPLITS = 500


@dataclass(eq=False)
class WrapperRecord:
    fact: Wrapper
    instance: Callable[[], object]
    argument_names: list[str]
    latest_stack: int = NONE
    scattered: bool = False
    splits: dict[tuple[int, ...], Split] = field(default_factory=dict)


class Wrappers:
    def __init__(self, recorder: Recorder, stacks: StackTable, tree: ModuleTree) -> None:
        self._recorder, self._stacks, self._tree = recorder, stacks, tree
        self.on_new: Callable[[], object] = lambda: None
        self._instances: WeakRegistry[WrapperRecord] = WeakRegistry()
        self._functional: dict[tuple[int, ...], WrapperRecord] = {}
        self._numbers, self._split_numbers = itertools.count(), itertools.count()
        self.all: list[WrapperRecord] = []
        self.replicating: dict[int, WrapperRecord] = {}  # by the wrapped module's number

    def start(self, existing: list[nn.Module]) -> None:
        recorder = self._recorder
        for kind in (DataParallel, DistributedDataParallel):
            for constructor in ("__init__", "__setstate__"):
                watch_calls(recorder, sources.WRAPPERS, kind, constructor, after=self._built)
        # These three and not forward(), which is in the traceback of every error in a model.
        watch_calls(recorder, sources.WRAPPERS, *internals.SCATTER.slot, after=self._scattered)
        watch_calls(recorder, sources.WRAPPERS, *internals.REPLICATE.slot, before=self._replicated)
        watch_calls(recorder, sources.WRAPPERS, *internals.GATHER.slot, after=self._gathered)
        for module in existing:
            if isinstance(module, (DataParallel, DistributedDataParallel)) and "device_ids" in vars(module):
                self.of(module)

    def of(self, wrapper: Any, stack: int = NONE) -> WrapperRecord:
        if tracked := self._instances.find(wrapper):
            return tracked
        own, inner = self._tree.know(wrapper).fact.id, self._tree.know(wrapper.module).fact.id
        device_ids = list(wrapper.device_ids or [])

        def track() -> WrapperRecord:
            distributed = isinstance(wrapper, DistributedDataParallel)
            return self._track(
                wrapper.module,
                kind="DistributedDataParallel" if distributed else "DataParallel",
                module=own,
                inner=inner,
                device_ids=device_ids,
                stack=stack,
                dim=vars(wrapper).get("dim", 0),
                ranks=ranks_of(wrapper.process_group) if distributed else "",
            )

        tracked = self._instances.assign(wrapper, (self._stacks.user_part(stack), inner, *device_ids), track)
        tracked.instance = weakref.ref(wrapper)
        for module in wrapper.module.modules():
            known = self._tree.know(module)
            # A wrapper that is in use stays the holder when a second one is built beside it.
            if known.holder is None or known.holder.instance() is None or not known.holder.fact.calls:
                known.holder = tracked
        return tracked

    def count_call(self, tracked: WrapperRecord) -> None:
        tracked.fact.calls += 1
        if tracked.fact.kind == "DataParallel" or tracked.fact.call_stack == NONE:
            tracked.latest_stack = self._stacks.here()
        if tracked.fact.call_stack == NONE:
            tracked.fact.call_stack = tracked.latest_stack
        self._recorder.update(tracked.fact)

    def _track(self, module: nn.Module, /, **details: Any) -> WrapperRecord:
        fact = Wrapper(id=next(self._numbers), parameter_bytes=bytes_of(module.parameters()), **details)
        tracked = WrapperRecord(fact, lambda: True, _argument_names(module))
        self.all.append(tracked)
        self._recorder.add(tracked.fact)
        self.on_new()
        return tracked

    def _built(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: None) -> None:
        # A cycle in a pickle can leave the wrapped module empty for now.
        if internals.is_built_module(args[0].module):
            self.of(args[0], self._stacks.here())

    def _caller(self) -> WrapperRecord | None:
        frame: Any = sys._getframe(1)
        while frame and frame.f_globals.get("__name__") != internals.DATA_PARALLEL:
            frame = frame.f_back
        names = frame.f_locals if frame else {}
        if "self" in names:
            return None if is_replica(names["self"]) else self.of(names["self"])
        if "module" not in names:
            return None
        inner, device_ids = self._tree.know(names["module"]).fact.id, list(names["device_ids"])
        if (inner, *device_ids) not in self._functional:
            self._functional[(inner, *device_ids)] = self._track(
                names["module"],
                kind="DataParallel",
                module=NONE,
                inner=inner,
                device_ids=device_ids,
                stack=self._stacks.here(),
                dim=names["dim"],
            )
        return self._functional[(inner, *device_ids)]

    def _scattered(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if (tracked := self._caller()) is None:
            return
        self.count_call(tracked)
        tracked.scattered = True
        fact, training = tracked.fact, torch.is_grad_enabled()
        arguments = [
            Argument(name, shape, count_chunks(shape[fact.dim], len(fact.device_ids)))
            for name, tensor in _named_arguments(tracked.argument_names, args[0], args[1] or {})
            if (shape := shape_of(tensor))
        ]
        key = (tracked.latest_stack, training, *(argument.chunks for argument in arguments))
        if key not in tracked.splits and len(tracked.splits) < _MAX_SPLITS:
            tracked.splits[key] = Split(
                id=next(self._split_numbers),
                wrapper=fact.id,
                stack=tracked.latest_stack,
                arguments=arguments,
                replicas=max(len(result[0]), 1),
                training=training,
            )
        if split := tracked.splits.get(key):
            split.calls += 1
            self._recorder.update(split)

    def _replicated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if tracked := self._caller():
            if not tracked.scattered:  # a subclass with a scatter of its own
                self.count_call(tracked)
            tracked.scattered = False
            self.replicating[tracked.fact.inner] = tracked

    def _gathered(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        outputs = [tensor for _, tensor in named_tensors(result)]
        size = bytes_of(outputs)
        if (tracked := self._caller()) and size > tracked.fact.gathered_bytes:
            largest = max(outputs, key=Tensor.numel)
            tracked.fact.gathered_bytes, tracked.fact.output_device = size, device_of(largest)
            tracked.fact.gathered_shape = shape_of(largest) or []
            self._recorder.update(tracked.fact)


def count_chunks(rows: int, devices: int) -> int:
    """As Tensor.chunk splits: 9 rows on 4 devices make 3 chunks of 3."""
    return math.ceil(rows / math.ceil(rows / devices)) if rows else devices


def ranks_of(group: Any) -> str:
    return to_ranges(internals.group_ranks(group))


def _argument_names(module: nn.Module) -> list[str]:
    if not inspect.ismethod(module.forward):
        return []
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def _named_arguments(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    positional = itertools.chain(names, (f"args[{index}]" for index in itertools.count(len(names))))
    for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
        yield from named_tensors(value, name)
