"""Starts every source that needs torch, and connects them. A source that fails to start costs only its own facts."""

import os
import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.event_counters import EventCounters
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import StackTable
from gpuwatch.capture.cuda.allocator_stats import TensorMemory
from gpuwatch.capture.cuda.contexts import CudaContexts
from gpuwatch.capture.cuda.device_choices import watch_choices
from gpuwatch.capture.cuda.stream_poller import StreamPoller
from gpuwatch.capture.cuda.visible_devices import VisibleDevices
from gpuwatch.capture.distributed.batch_checksums import BatchChecksums
from gpuwatch.capture.distributed.collectives import Collectives
from gpuwatch.capture.distributed.gradient_sync import GradientSync
from gpuwatch.capture.host.background_work import BackgroundWork
from gpuwatch.capture.host.cpu_usage import CpuUse
from gpuwatch.capture.host.gc_pauses import watch_collections
from gpuwatch.capture.modules.call_sites import CallSites
from gpuwatch.capture.modules.hook_schedule import HookSchedule
from gpuwatch.capture.modules.parallel_wrappers import Wrappers
from gpuwatch.capture.modules.replica_errors import ReplicaErrors
from gpuwatch.capture.modules.tree import ModuleTree, living_modules
from gpuwatch.capture.stack_sampler import StackSampler
from gpuwatch.capture.training.compilations import Compilations
from gpuwatch.capture.training.data_loaders import Loaders
from gpuwatch.capture.training.optimizer_steps import Steps
from gpuwatch.errors import log
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Series, Torch

T = TypeVar("T")


class Sources:
    def __init__(self, recorder: Recorder, stacks: StackTable, models_may_exist: bool) -> None:
        self._recorder, self._stacks = recorder, stacks
        self._kinds_seen: set[str] = set()
        self._devices: CudaContexts | None = None
        self._queues: StreamPoller | None = None
        self._memory: TensorMemory | None = None
        self._hooks: HookSchedule | None = None
        self._describe_torch()
        if "numpy" in sys.modules:  # torch has imported it. Here, since a background thread must import nothing
            import_module("gpuwatch.recording.summary")
        _say_if_unsupported(recorder)
        self._marks, self._tree = EventCounters(recorder), ModuleTree(recorder, stacks)
        self._marks.on_new_series.append(self._new_series)
        self._wrappers, self._strays = (
            Wrappers(recorder, stacks, self._tree),
            ReplicaErrors(recorder, stacks, self._tree),
        )
        self._reducing = GradientSync(recorder, self._wrappers.all)

        if internals.has_cuda() and not _is_rocm(recorder):
            self._start_cuda()
        self._probe = StackSampler(recorder, stacks, self._tree, self._devices, self._queues)
        cpu = self._start(sources.CPU_USE, CpuUse, recorder)
        self._start(sources.CPU_USE, BackgroundWork, recorder, lambda: self._marks.latest)
        self._start(sources.GARBAGE_COLLECTIONS, watch_collections, recorder)
        self._steps = self._start(sources.STEPS, Steps, recorder, stacks, self._marks, self._read_memory)
        if self._steps:
            self._steps.listeners.append(lambda *_: self._this_thread_trains(steps=True))
        self._loaders = self._start(sources.LOADERS, Loaders, recorder, stacks, self._marks, cpu)
        self._start_modules(models_may_exist)
        if torch.distributed.is_available():
            parts = recorder, stacks, self._marks, self._wrappers, self._reducing
            self._start(sources.COLLECTIVES, Collectives, *parts, self._joined_other_ranks)
        self._start(sources.COMPILATIONS, Compilations, recorder, stacks, self._compiler_in_play, self._probe.speed_up)
        if self._hooks:
            self._start(sources.MODULES, self._hooks.start)
        self._probe.start()

    def mark_step(self) -> None:
        if self._steps:
            self._steps.mark()

    def context_made(self, index: int) -> None:
        """For virtual GPUs, whose contexts appear too quickly for the probe to see which line made them."""
        if self._devices:
            self._recorder.guard(sources.DEVICES, self._devices.context_made)(index, self._stacks.here())

    def replica_stack(self, message: str) -> int:
        """Where an error began, if DataParallel has raised it again in the calling thread."""
        return self._strays.latest_error_stack if re.search(r"Caught \w+ in replica", message) else NONE

    def _start(self, source: str, start: Callable[..., T], *args: Any) -> T | None:
        return self._recorder.guard(source, start)(*args)

    def _start_cuda(self) -> None:
        recorder, stacks = self._recorder, self._stacks
        self._devices = self._start(sources.DEVICES, CudaContexts, recorder, stacks)
        self._start(sources.CUDA_SETTINGS, VisibleDevices, recorder, stacks)
        self._start(sources.DEVICE_CHOICES, watch_choices, recorder, stacks)
        if self._devices:
            self._memory = TensorMemory(recorder, self._devices)
            if not recorder.process.virtual_gpus:
                self._start(sources.DEVICE_CHOICES, self._devices.watch_set_device)
                self._queues = self._start(sources.QUEUE, StreamPoller, recorder, self._devices)

    def _start_modules(self, models_may_exist: bool) -> None:
        def start_tree() -> list[torch.nn.Module]:
            internals.require_module_attributes()
            existing = living_modules() if models_may_exist else []
            self._tree.start(existing)
            return existing

        def make_hooks() -> HookSchedule:
            calls = CallSites(self._recorder, self._stacks, self._tree, self._wrappers, self._strays)
            return HookSchedule(self._recorder, self._stacks, self._marks, calls, self._this_thread_trains)

        if (existing := self._start(sources.MODULES, start_tree)) is None:
            return
        self._start(sources.WRAPPERS, self._wrappers.start, existing)
        self._start(sources.REPLICA_ERRORS, self._strays.start)
        self._hooks = self._start(sources.MODULES, make_hooks)
        if self._hooks:
            self._wrappers.on_new = self._hooks.prompt
            self._probe.follow_modules(self._hooks.prompt)
        if any(internals.uncompiled(module) is not None for module in existing):
            self._compiler_in_play()

    def _this_thread_trains(self, steps: bool = False) -> None:
        self._probe.this_thread_trains(steps)
        self._read_memory()

    def _read_memory(self) -> None:
        if self._memory:
            self._memory.read_if_due()

    def _new_series(self, series: Series) -> None:
        if series.kind in ("step", "forward", "no-grad"):
            if self._hooks:
                self._hooks.prompt()
            if series.kind not in self._kinds_seen:
                self._kinds_seen.add(series.kind)
                self._probe.speed_up()
                # Not sooner: asking sets up the thread pool, which the script may want to size first.
                self._describe_torch(torch.get_num_threads())

    def _joined_other_ranks(self) -> None:
        if self._loaders:
            self._start(sources.BATCH_CHECKSUMS, BatchChecksums, self._recorder, self._loaders)
        if self._steps:
            self._steps.listeners.append(self._recorder.guard(sources.GRADIENT_SYNC, self._reducing.stepped))

    def _compiler_in_play(self) -> None:
        if self._hooks:
            self._hooks.give_way_to_compiler()
        self._reducing.wrappers_are_visible = False

    def _describe_torch(self, threads: int | None = None) -> None:
        rocm = torch.version.hip if _is_rocm(self._recorder) else None
        version = str(torch.__version__)
        self._recorder.add(
            Torch(version=version, cuda=torch.version.cuda, threads=threads, rocm=rocm, untested=_is_untested())
        )


def _is_rocm(recorder: Recorder) -> bool:
    return bool(torch.version.hip) and not recorder.process.virtual_gpus


def _is_untested() -> bool:
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    return not internals.OLDEST_TESTED <= version <= internals.NEWEST_TESTED


def _say_if_unsupported(recorder: Recorder) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":  # once for each host is enough
        return
    if _is_rocm(recorder):
        log("this is a ROCm build of torch. gpuwatch supports only NVIDIA GPUs, so it cannot measure this run's GPUs.")
    elif _is_untested():
        oldest, newest = (".".join(map(str, each)) for each in (internals.OLDEST_TESTED, internals.NEWEST_TESTED))
        log(f"torch {torch.__version__} is untested: gpuwatch was tested with versions from {oldest} to {newest}.")
