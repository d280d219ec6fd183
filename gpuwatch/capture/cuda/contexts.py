"""Records CUDA's devices and their contexts, once the script has started CUDA. It never creates a context."""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, CudaContext, CudaDevice

_CONTEXT_SECONDS = 0.3  # about what creating a context takes
_LATE_SECONDS = 0.1


class CudaContexts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._stacks = recorder, recorder.stacks
        self._has_context, self._cuda_count = internals.CUDA_HAS_CONTEXT.value, internals.CUDA_DEVICE_COUNT.value
        self._lock = threading.RLock()
        self._count = 0
        self._samples: deque[tuple[float, int]] = deque(maxlen=32)  # the latest times and stacks
        self._started_by_selecting: int | None = None
        self.with_context: list[int] = []
        self._find_contexts(lambda: NONE)
        recorder.before_flush(sources.DEVICES, self._look_once_more)

    def watch_set_device(self) -> None:
        """set_device() holds the GIL, so samples alone could not tell its context from one made just before."""

        def after(args: tuple[Any, ...], *_: object) -> None:
            if args[0] >= 0 and args[0] not in self.with_context and self._has_context(args[0]):
                self.context_made(args[0], self._stacks.here())

        def before(args: tuple[Any, ...], *_: object) -> None:
            if not torch.cuda.is_initialized():
                self._started_by_selecting = args[0]
            elif args[0] not in self.with_context:
                self._find_contexts(self._slowest_stack)

        watch_calls(self._recorder, sources.DEVICES, *internals.CUDA_SET_DEVICE.slot, before, after)

    def sampled(self, time: float, late: float, stack: int, in_torch_cuda: bool) -> None:
        """Other code may hold the GIL for long too, but only torch.cuda does that to create a context."""
        if late > _LATE_SECONDS and not in_torch_cuda and self._samples:
            stack = self._samples[-1][1]
        self._samples.append((time, stack))
        self._find_contexts(self._slowest_stack)

    def context_made(self, index: int, stack: int) -> None:
        with self._lock:
            if index not in self.with_context:
                self.with_context.append(index)
                self._recorder.add(CudaContext(time=now(), device=index, stack=stack))

    def _look_once_more(self) -> None:
        if self._recorder.is_last_flush:
            self._find_contexts(self._slowest_stack)

    def _find_contexts(self, blame: Callable[[], int]) -> None:
        """`blame` gives the stack that made a context, if one is new."""
        if not self._count and torch.cuda.is_initialized():
            self._describe()
            # torch.cuda.Stream() can create a context before torch has started CUDA, and then no line is known.
            for index in range(self._count) if self._started_by_selecting is not None else ():
                if index != self._started_by_selecting and self._has_context(index):
                    self.context_made(index, NONE)
        for index in range(self._count):
            if index not in self.with_context and self._has_context(index):
                self.context_made(index, blame())

    def _slowest_stack(self) -> int:
        """Creating a context is slow, so the line that took most of the recent time probably did it."""
        # The time since the last sample counts too, because our query may have waited for the context.
        time, samples, seconds = now(), list(self._samples), defaultdict[int, float](float)
        for (start, _), (end, stack) in itertools.pairwise([*samples, *((time, last) for _, last in samples[-1:])]):
            if end > time - _CONTEXT_SECONDS:
                seconds[stack] += end - start
        return max(seconds, key=seconds.__getitem__, default=NONE)

    def _describe(self) -> None:
        # torch.cuda.device_count() alone is wrong if CUDA_VISIBLE_DEVICES was changed too late.
        count = min(self._cuda_count(), torch.cuda.device_count())
        for index in range(count):
            gpu = torch.cuda.get_device_properties(index)
            self._recorder.add(CudaDevice(id=index, uuid=f"GPU-{gpu.uuid}", name=gpu.name, memory=gpu.total_memory))
        self._count = count
