"""Records each DataLoader's settings, epochs and batches, and what its workers do with their time."""

from __future__ import annotations

import contextlib
import itertools
import math
import multiprocessing
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from gpuwatch.capture.identities import Identities
from gpuwatch.capture.marks import Counter, Marks
from gpuwatch.capture.patches import watch_calls
from gpuwatch.capture.process import now
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.stacks import Stacks
from gpuwatch.recording.facts import NONE, Loader

PROBE = "data loaders"
_EARLY_SECONDS, _LATER_PERIOD = 30.0, 5.0
_REMEMBERED_DATASETS = 256


@dataclass(eq=False)
class Followed:
    fact: Loader
    epochs: Counter | None = None
    batches: Counter | None = None


class Loaders:
    def __init__(self, recorder: Recorder, stacks: Stacks, marks: Marks) -> None:
        self._recorder, self._stacks, self._marks = recorder, stacks, marks
        self._loaders: Identities[Followed] = Identities()
        self._iterators: dict[int, tuple[weakref.ref[Any], Followed]] = {}
        self._built_at: dict[int, int] = {}  # by the dataset's id
        self._numbers = itertools.count()
        self._workers: dict[int, tuple[psutil.Process, float, float]] = {}  # with its CPU seconds and bytes read
        self._polled, self._own_seconds = now(), time.process_time()
        self.on_batch: Callable[[Followed, Any, Any], object] | None = None
        watch_calls(recorder, PROBE, DataLoader, "__init__", after=self._built)
        watch_calls(recorder, PROBE, DataLoader, "__iter__", before=self._epoch_begins, after=self._iterating)
        watch_calls(recorder, PROBE, _BaseDataLoaderIter, "__next__", after=self._yielded)
        recorder.before_flush("CPU use", self._poll_cpu)

    def _of_iterator(self, iterator: Any) -> Followed | None:
        entry = self._iterators.get(id(iterator))
        return entry[1] if entry and entry[0]() is iterator else None

    def _follow(self, loader: Any, stack: int) -> Followed:
        def make() -> Followed:
            return Followed(Loader(id=next(self._numbers), stack=stack, loop_stack=NONE))

        return self._loaders.assign(loader, (stack, type(loader.dataset).__name__), make)

    def _built(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: None) -> None:
        stack, dataset = self._stacks.here(), id(args[0].dataset)
        if len(self._built_at) > _REMEMBERED_DATASETS:
            self._built_at.clear()
        if self._stacks.user_part(stack) == stack:
            self._built_at[dataset] = stack
        # Accelerate and Lightning rebuild the user's loader; the line to change is still the user's.
        self._follow(args[0], self._built_at.get(dataset, stack))

    def _epoch_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        loader = args[0]
        followed = self._loaders.find(loader) or self._follow(loader, NONE)
        fact = followed.fact
        sampler = getattr(loader.batch_sampler, "sampler", None)
        context = loader.multiprocessing_context or multiprocessing
        fact.dataset = type(loader.dataset).__name__
        fact.sampler = type(loader.sampler if sampler is None else sampler).__name__
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        fact.batch_size = batch_size if isinstance(batch_size, int) else None
        fact.workers, fact.pinned = int(loader.num_workers), bool(loader.pin_memory)
        fact.persistent, fact.spawns = bool(loader.persistent_workers), _start_method(context) != "fork"
        if followed.epochs is None:
            fact.loop_stack = self._stacks.here()
            details = {"label": fact.dataset, "stack": fact.loop_stack, "owner": fact.id}
            followed.epochs, followed.batches = (self._marks.counter(kind=k, **details) for k in ("epoch", "batch"))
        followed.epochs.mark()
        self._recorder.update(fact)

    def _iterating(self, args: tuple[Any, ...], kwargs: dict[str, Any], iterator: Any) -> None:
        if followed := self._loaders.find(args[0]):
            alive = {key: entry for key, entry in list(self._iterators.items()) if entry[0]() is not None}
            self._iterators = alive | {id(iterator): (weakref.ref(iterator), followed)}
            for worker in getattr(iterator, "_workers", ()):
                with contextlib.suppress(psutil.Error):
                    self._workers.setdefault(worker.pid, (psutil.Process(worker.pid), 0.0, 0.0))

    def _yielded(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch: Any) -> None:
        followed = self._of_iterator(args[0])
        if followed and followed.batches:
            followed.batches.mark()
            if self.on_batch:
                self.on_batch(followed, args[0], batch)

    def _poll_cpu(self) -> None:
        elapsed = now() - self._polled
        if elapsed < (0.2 if now() - self._recorder.process.started < _EARLY_SECONDS else _LATER_PERIOD):
            return
        seconds = read = on_disk = workers = 0.0
        for pid, (process, seconds_before, read_before) in list(self._workers.items()):
            try:
                with process.oneshot():
                    seconds_now = sum(process.cpu_times()[:2])
                    on_disk += process.status() == psutil.STATUS_DISK_SLEEP
                    read_now = process.io_counters().read_bytes if hasattr(process, "io_counters") else math.nan
            except (psutil.Error, ValueError):
                del self._workers[pid]
                continue
            self._workers[pid] = process, seconds_now, read_now
            seconds, read, workers = seconds + seconds_now - seconds_before, read + read_now - read_before, workers + 1
        own = time.process_time()
        row = now(), (own - self._own_seconds) / elapsed, int(workers), seconds / elapsed, on_disk, read / elapsed
        self._recorder.rows["cpu"].append(row)
        self._polled, self._own_seconds = now(), own


def _start_method(context: Any) -> str:
    """Without fixing it, which would make the script's own set_start_method() fail."""
    return context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
