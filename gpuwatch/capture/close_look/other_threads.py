"""Records which other Python thread is busy at each sample, and on which line."""

import contextlib
import random
import sys
import threading
import time
from types import FrameType

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import callers, is_in_package
from gpuwatch.recording.facts import NONE

_BUSY_CORES, _BLOCKED_CORES = 0.15, 0.5
_WAITING_MODULES = ("threading", "queue", "selectors", "concurrent.futures.thread", "multiprocessing.connection")


class OtherThreads:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._random = recorder, random.Random()
        self._read_at, self._cpu_seconds = 0.0, dict[int, float]()

    def read(self, now: float, training: int, frames: dict[int, FrameType], record: bool) -> bool:
        """Returns whether any other thread is busy, or has only just started."""
        if not frames:
            self._cpu_seconds = {}
            return False
        before, elapsed = self._cpu_seconds, max(now - self._read_at, 1e-6)
        self._read_at, self._cpu_seconds = now, _cpu_seconds_by_thread()
        cores = {
            ident: (used - before[ident]) / elapsed for ident, used in self._cpu_seconds.items() if ident in before
        }
        own_cores = cores.get(training, 1.0)
        others = [ident for ident in frames if ident in cores]
        chosen = max(others, key=cores.__getitem__, default=NONE)
        is_busy = cores.get(chosen, 0) >= _BUSY_CORES
        if not is_busy:  # the training thread may wait for one that itself waits, for a disk or the network
            awake = [ident for ident in others if frames[ident].f_globals.get("__name__") not in _WAITING_MODULES]
            chosen = self._random.choice(awake) if awake and own_cores < _BLOCKED_CORES else NONE
        if record and chosen != NONE:
            stack = self._recorder.stacks.of(frames[chosen])
            self._recorder.rows["threads"].append((now, stack, min(cores[chosen], 1), min(own_cores, 1)))
        return is_busy or any(ident in self._cpu_seconds and ident not in before for ident in frames)


class Helpers:
    """The threads that run Python for the training thread while it waits: autograd's, and DataParallel's replicas."""

    def __init__(self) -> None:
        self._random, self._cpu_seconds = random.Random(), dict[int, float]()

    def working_for(self, frame: FrameType, others: dict[int, FrameType]) -> FrameType | None:
        module = frame.f_globals.get("__name__")
        if module in ("torch.autograd", "torch.autograd.graph"):
            # C++ starts autograd's threads, so their stacks do not begin in `threading`.
            main = threading.main_thread().ident
            frames = [
                each for ident, each in others.items() if ident != main and _outermost_module(each) != "threading"
            ]
            return self._random.choice(frames) if frames else None
        if module != "threading" or not is_in_package(frame, internals.PARALLEL_APPLY):
            return None
        # Replicas share the GIL, so a replica that has used no CPU was only waiting for another.
        before, self._cpu_seconds = self._cpu_seconds, _cpu_seconds_by_thread()
        replicas = [ident for ident, each in others.items() if is_in_package(each, internals.PARALLEL_APPLY)]
        used = [(self._cpu_seconds.get(ident, 0), before.get(ident, 0)) for ident in replicas]
        weights = [1e-9 + (now - then if now >= then else now) for now, then in used]  # a new thread may reuse an id
        return others[self._random.choices(replicas, weights)[0]] if replicas else None


def _outermost_module(frame: FrameType) -> object:
    return [*callers(frame)][-1].f_globals.get("__name__")


def _cpu_seconds_by_thread() -> dict[int, float]:
    seconds = {}
    for thread in threading.enumerate() if sys.platform == "linux" else ():
        # Linux's own id for a thread's CPU clock. pthread_getcpuclockid() can crash on a thread that has just ended.
        with contextlib.suppress(OSError):
            if thread.ident and thread.native_id:
                seconds[thread.ident] = time.clock_gettime(~thread.native_id << 3 | 6)
    return seconds
