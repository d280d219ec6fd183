"""Records every DataParallel and DDP when it is built, and counts its calls."""

import functools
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
from gpuwatch.capture.core.stack_table import callers
from gpuwatch.capture.core.weak_registry import WeakRegistry
from gpuwatch.capture.modules.tree import ModuleRecord, ModuleTree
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
    def __init__(self, recorder: Recorder, tree: ModuleTree) -> None:
        self._recorder, self._stacks, self._tree = recorder, recorder.stacks, tree
        self.on_new: Callable[[], object] = lambda: None
        self._instances: WeakRegistry[WrapperRecord] = WeakRegistry()
        self._functional: dict[tuple[int, ...], WrapperRecord] = {}
        self._numbers, self._split_numbers = itertools.count(), itertools.count()
        self.by_id: dict[int, WrapperRecord] = {}
        self.replicating: dict[int, WrapperRecord] = {}  # by the wrapped module's number

    def start(self, existing: list[nn.Module]) -> None:
        watch = functools.partial(watch_calls, self._recorder, sources.WRAPPERS)
        for kind in (DataParallel, DistributedDataParallel):
            for constructor in ("__init__", "__setstate__"):
                watch(kind, constructor, after=self._built)
        # forward() is not wrapped, because it is in the traceback of every error in a model.
        watch(*internals.SCATTER.slot, after=self._scattered)
        watch(*internals.REPLICATE.slot, before=self._replicated)
        watch(*internals.GATHER.slot, after=self._gathered)
        for module in existing:
            if isinstance(module, (DataParallel, DistributedDataParallel)) and "device_ids" in vars(module):
                self.of(module)

    def of(self, wrapper: Any, stack: int = NONE) -> WrapperRecord:
        if record := self._instances.find(wrapper):
            return record
        own, inner = self._tree.record_of(wrapper).fact.id, self._tree.record_of(wrapper.module).fact.id
        device_ids = list(wrapper.device_ids or [])

        def add() -> WrapperRecord:
            group = wrapper.process_group if isinstance(wrapper, DistributedDataParallel) else None
            return self._add(wrapper.module, own, device_ids, stack, vars(wrapper).get("dim", 0), group)

        record = self._instances.assign(wrapper, (self._stacks.user_part(stack), inner, *device_ids), add)
        record.instance = weakref.ref(wrapper)
        for module in map(self._tree.record_of, wrapper.module.modules()):
            # A module keeps a wrapper that is in use, even when a second one is built around it.
            earlier = self.around(module)
            if earlier is None or earlier.instance() is None or not earlier.fact.calls:
                module.wrapper_id = record.fact.id
        return record

    def around(self, module: ModuleRecord) -> WrapperRecord | None:
        return self.by_id.get(module.wrapper_id)

    def count_call(self, record: WrapperRecord) -> None:
        record.fact.calls += 1
        if record.fact.kind == "DataParallel" or record.fact.call_stack == NONE:
            record.latest_stack = self._stacks.here()
        if record.fact.call_stack == NONE:
            record.fact.call_stack = record.latest_stack
        self._recorder.update(record.fact)

    def _add(self, module: nn.Module, own: int, gpus: list[int], stack: int, dim: int, group: Any) -> WrapperRecord:
        """`group` is the process group of a DDP, and None for DataParallel."""
        fact = Wrapper(
            id=next(self._numbers),
            kind="DataParallel" if group is None else "DistributedDataParallel",
            module=own,
            inner=self._tree.record_of(module).fact.id,
            device_ids=gpus,
            stack=stack,
            dim=dim,
            parameter_bytes=bytes_of(module.parameters()),
            ranks="" if group is None else ranks_of(group),
        )
        record = self.by_id[fact.id] = WrapperRecord(fact, lambda: True, _argument_names(module))
        self._recorder.add(fact)
        self.on_new()
        return record

    def _built(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: None) -> None:
        # A cycle in a pickle can leave the wrapped module empty for now.
        if internals.is_built_module(args[0].module):
            self.of(args[0], self._stacks.here())

    def _caller(self) -> WrapperRecord | None:
        frames = callers(sys._getframe(1))
        names = next((f.f_locals for f in frames if f.f_globals.get("__name__") == internals.DATA_PARALLEL), {})
        if "self" in names:
            return None if is_replica(names["self"]) else self.of(names["self"])
        if "module" not in names:
            return None
        module, device_ids = names["module"], list(names["device_ids"])  # of the function data_parallel()
        if (key := (self._tree.record_of(module).fact.id, *device_ids)) not in self._functional:
            self._functional[key] = self._add(module, NONE, device_ids, self._stacks.here(), names["dim"], None)
        return self._functional[key]

    def _scattered(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if (record := self._caller()) is None:
            return
        self.count_call(record)
        record.scattered = True
        fact, training = record.fact, torch.is_grad_enabled()
        arguments = [
            Argument(name, shape, count_chunks(shape[fact.dim], len(fact.device_ids)))
            for name, tensor in _named_arguments(record.argument_names, args[0], args[1] or {})
            if (shape := shape_of(tensor))
        ]
        key = (record.latest_stack, training, *(argument.chunks for argument in arguments))
        if key not in record.splits and len(record.splits) < _MAX_SPLITS:
            record.splits[key] = Split(
                id=next(self._split_numbers),
                wrapper=fact.id,
                stack=record.latest_stack,
                arguments=arguments,
                replicas=max(len(result[0]), 1),
                training=training,
            )
        if split := record.splits.get(key):
            split.calls += 1
            self._recorder.update(split)

    def _replicated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if record := self._caller():
            if not record.scattered:  # a subclass with a scatter of its own
                self.count_call(record)
            record.scattered = False
            self.replicating[record.fact.inner] = record

    def _gathered(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        outputs = [tensor for _, tensor in named_tensors(result)]
        size = bytes_of(outputs)
        if (record := self._caller()) and size > record.fact.gathered_bytes:
            largest = max(outputs, key=Tensor.numel)
            record.fact.gathered_bytes, record.fact.output_device = size, device_of(largest)
            record.fact.gathered_shape = shape_of(largest) or []
            self._recorder.update(record.fact)


def count_chunks(rows: int, devices: int) -> int:
    """Tensor.chunk splits 9 rows for 4 devices into 3 chunks of 3."""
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
