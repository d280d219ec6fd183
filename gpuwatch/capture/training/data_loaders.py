"""Records each DataLoader's settings, epochs and batches."""

import itertools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.weak_registry import WeakRegistry
from gpuwatch.capture.host.cpu_usage import CpuUse
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import device_of, named_tensors
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Loader

_REMEMBERED_DATASETS = 256


@dataclass(eq=False)
class LoaderRecord:
    fact: Loader
    epochs: EventCounter | None = None
    batches: EventCounter | None = None


class Loaders:
    def __init__(self, recorder: Recorder, cpu: CpuUse | None) -> None:
        self._recorder, self._stacks, self._cpu = recorder, recorder.stacks, cpu
        self._loaders: WeakRegistry[LoaderRecord] = WeakRegistry()
        self._iterators: WeakRegistry[LoaderRecord] = WeakRegistry()
        self._built_at: dict[int, int] = {}  # by the dataset's id
        self._numbers = itertools.count()
        self.on_batch: Callable[[LoaderRecord, Any, Any], object] | None = None
        internals.require_loader_attributes()
        watch_calls(recorder, sources.LOADERS, DataLoader, "__init__", after=self._built)
        watch_calls(recorder, sources.LOADERS, DataLoader, "__iter__", before=self._epoch_begins, after=self._iterating)
        watch_calls(recorder, sources.LOADERS, *internals.NEXT_BATCH.slot, after=self._yielded)

    def _register(self, loader: Any, stack: int) -> LoaderRecord:
        def make() -> LoaderRecord:
            return LoaderRecord(Loader(id=next(self._numbers), stack=stack, loop_stack=NONE))

        record = self._loaders.assign(loader, (stack, type(loader.dataset).__name__), make)
        record.fact.built += 1
        return record

    def _built(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: None) -> None:
        stack, dataset = self._stacks.here(), id(args[0].dataset)
        if len(self._built_at) > _REMEMBERED_DATASETS:
            self._built_at.clear()
        if self._stacks.user_part(stack) == stack:
            self._built_at[dataset] = stack
        # Accelerate and Lightning rebuild the user's loader; the line to change is still the user's.
        self._register(args[0], self._built_at.get(dataset, stack))

    def _epoch_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        loader = args[0]
        record = self._loaders.find(loader) or self._register(loader, NONE)
        fact = record.fact
        sampler = getattr(loader.batch_sampler, "sampler", None)
        context = loader.multiprocessing_context or multiprocessing
        fact.dataset, fact.iterable = type(loader.dataset).__name__, isinstance(loader.dataset, IterableDataset)
        fact.sampler = type(loader.sampler if sampler is None else sampler).__name__
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        fact.batch_size = batch_size if isinstance(batch_size, int) else None
        fact.workers, fact.pinned = int(loader.num_workers), bool(loader.pin_memory)
        fact.persistent, fact.spawns = bool(loader.persistent_workers), _start_method(context) != "fork"
        if record.epochs is None:
            fact.loop_stack = self._stacks.here()
            if fact.spawns and not fact.workers:  # a diff that adds workers must also add the main guard
                self._stacks.files.want(None)
            details = {"label": fact.dataset, "stack": fact.loop_stack, "owner": fact.id}
            record.epochs, record.batches = (self._recorder.counters.new(kind=k, **details) for k in ("epoch", "batch"))
        record.epochs.count()
        self._recorder.update(fact)

    def _iterating(self, args: tuple[Any, ...], kwargs: dict[str, Any], iterator: Any) -> None:
        if record := self._loaders.find(args[0]):
            if self._iterators.find(iterator) is not record:  # persistent workers keep their iterator
                self._iterators.assign(iterator, record, lambda: record)
            if self._cpu:
                self._cpu.add_workers(internals.worker_pids(iterator))

    def _yielded(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any) -> None:
        record = self._iterators.find(args[0])
        if record and record.batches:
            if not record.batches.flushed and not record.batches.times:
                record.fact.yields_gpu_tensors = any(device_of(tensor) >= 0 for _, tensor in named_tensors(batch))
                self._recorder.update(record.fact)
            record.batches.count()
            if self.on_batch:
                self.on_batch(record, args[0], batch)


def _start_method(context: Any) -> str:
    """Reads it without freezing it, which would make the script's own set_start_method() fail."""
    return context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
