"""Starts and connects the sources that need torch. If one fails, only those that depend on it are lost too."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from gpuwatch.capture.close_look.schedule import CloseLook
from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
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
    def __init__(self, recorder: Recorder, models_may_exist: bool) -> None:
        self._recorder = recorder
        self._kinds_seen: set[str] = set()
        self._contexts: CudaContexts | None = None
        self._queues: StreamPoller | None = None
        self._memory: TensorMemory | None = None
        self._hooks: HookSchedule | None = None
        self._torch = _describe_torch(recorder)
        recorder.add(self._torch)
        if "numpy" in sys.modules:  # a summary needs numpy, which gpuwatch must not be the first to import
            recorder.keep_summary()
        _warn_if_unsupported(self._torch)
        recorder.counters.on_new_series.append(self._new_series)
        self._tree = ModuleTree(recorder)
        self._wrappers, self._replica_errors = Wrappers(recorder, self._tree), ReplicaErrors(recorder, self._tree)
        self._gradient_sync = GradientSync(recorder, self._wrappers)

        if internals.has_cuda() and not self._torch.rocm:
            self._start_cuda()
        self._close_look = CloseLook(recorder) if self._queues else None
        self._sampler = StackSampler(recorder, self._tree, self._contexts, self._queues, self._close_look)
        cpu = self._guarded(sources.CPU_USE, CpuUse, recorder)
        self._guarded(sources.CPU_USE, BackgroundWork, recorder)
        self._guarded(sources.GARBAGE_COLLECTIONS, watch_collections, recorder)
        self._steps = self._guarded(sources.STEPS, Steps, recorder, self._this_thread_trains)
        if self._steps:
            self._steps.listeners.append(lambda *_: self._this_thread_trains(steps=True))
        self._loaders = self._guarded(sources.LOADERS, Loaders, recorder, cpu)
        self._start_modules(models_may_exist)
        if torch.distributed.is_available():
            parts = recorder, self._wrappers, self._gradient_sync, self._queues
            self._guarded(sources.COLLECTIVES, Collectives, *parts, self._joined_other_ranks)
        self._guarded(sources.COMPILATIONS, Compilations, recorder, self._compiler_in_use, self._sampler.speed_up)
        if self._hooks:
            self._guarded(sources.MODULES, self._hooks.start)
        self._sampler.start()

    def mark_step(self) -> None:
        if self._steps:
            self._steps.mark()

    def context_made(self, index: int) -> None:
        """Virtual GPUs call this, because their contexts appear too quickly for a sample to see the line."""
        if self._contexts:
            self._guarded(sources.DEVICES, self._contexts.context_made, index, self._recorder.stacks.here())

    def replica_stack(self, message: str) -> int:
        """Returns where an error began, if DataParallel has raised it again in the calling thread."""
        return self._replica_errors.latest_error_stack if re.search(r"Caught \w+ in replica", message) else NONE

    def _guarded(self, source: str, function: Callable[..., T], *args: Any) -> T | None:
        return self._recorder.guard(source, function)(*args)

    def _start_cuda(self) -> None:
        recorder = self._recorder
        self._contexts = self._guarded(sources.DEVICES, CudaContexts, recorder)
        self._guarded(sources.CUDA_SETTINGS, VisibleDevices, recorder)
        self._guarded(sources.DEVICE_CHOICES, watch_choices, recorder)
        if self._contexts:
            self._memory = TensorMemory(recorder, self._contexts)
            if not recorder.process.virtual_gpus:
                self._guarded(sources.DEVICES, self._contexts.watch_set_device)
                self._queues = self._guarded(sources.QUEUE, StreamPoller, recorder, self._contexts)

    def _start_modules(self, models_may_exist: bool) -> None:
        def start_tree() -> list[torch.nn.Module]:
            internals.require_module_attributes()
            existing = living_modules() if models_may_exist else []
            self._tree.start(existing)
            return existing

        def make_hooks() -> HookSchedule:
            calls = CallSites(self._recorder, self._tree, self._wrappers, self._replica_errors)
            return HookSchedule(self._recorder, calls, self._this_thread_trains)

        if (existing := self._guarded(sources.MODULES, start_tree)) is None:
            return
        self._guarded(sources.WRAPPERS, self._wrappers.start, existing)
        self._guarded(sources.REPLICA_ERRORS, self._replica_errors.start)
        self._hooks = self._guarded(sources.MODULES, make_hooks)
        if self._hooks:
            self._wrappers.on_new = self._hooks.request_window
            self._sampler.track_modules(self._hooks.request_window)
        if any(internals.uncompiled(module) is not None for module in existing):
            self._compiler_in_use()

    def _this_thread_trains(self, steps: bool = False) -> None:
        self._sampler.this_thread_trains(steps)
        self._read_memory()

    def _read_memory(self) -> None:
        if self._memory:
            self._memory.read_if_due()

    def _new_series(self, series: Series) -> None:
        if series.kind in ("step", "forward", "no-grad"):
            if self._hooks:
                self._hooks.request_window()
            if series.kind not in self._kinds_seen:
                self._kinds_seen.add(series.kind)
                self._sampler.speed_up()
                # Asking sooner would set up the thread pool, which the script may want to size first.
                self._recorder.add(replace(self._torch, threads=torch.get_num_threads()))

    def _joined_other_ranks(self) -> None:
        if self._loaders:
            self._guarded(sources.BATCH_CHECKSUMS, BatchChecksums, self._recorder, self._loaders)
        if self._steps:
            self._steps.listeners.append(self._recorder.guard(sources.GRADIENT_SYNC, self._gradient_sync.stepped))

    def _compiler_in_use(self) -> None:
        if self._hooks:
            self._hooks.give_way_to_compiler()
        if self._close_look and self._close_look.transfers:
            self._close_look.transfers.give_up()
        self._gradient_sync.wrappers_are_visible = False


def _describe_torch(recorder: Recorder) -> Torch:
    version = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    untested = not internals.OLDEST_TESTED <= version <= internals.NEWEST_TESTED
    rocm = None if recorder.process.virtual_gpus else torch.version.hip or None
    return Torch(version=str(torch.__version__), cuda=torch.version.cuda, rocm=rocm, untested=untested)


def _warn_if_unsupported(build: Torch) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":  # once for each host is enough
        return
    if build.rocm:
        log("this is a ROCm build of torch. gpuwatch supports only NVIDIA GPUs, so it cannot measure this run's GPUs.")
    elif build.untested:
        oldest, newest = (".".join(map(str, each)) for each in (internals.OLDEST_TESTED, internals.NEWEST_TESTED))
        log(f"torch {torch.__version__} is untested: gpuwatch was tested with versions from {oldest} to {newest}.")
