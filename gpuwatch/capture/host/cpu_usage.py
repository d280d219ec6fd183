"""Records the CPU and the memory that this process uses, and what its loader workers do."""

import math
import time
from typing import Any, NamedTuple

import psutil

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.recording import sources

_SHORTEST_PERIOD = 0.2


class _Use(NamedTuple):
    seconds: float
    read: float  # bytes
    runnable: bool  # it has a core, or waits for one
    on_disk: bool


class CpuUse:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._workers: dict[int, tuple[float, float]] = {}  # CPU seconds and bytes read, by PID
        self._polled, self._own_seconds = now(), time.process_time()
        self._process = psutil.Process()
        recorder.poll(sources.CPU_USE, self._poll)

    def add_workers(self, pids: list[int]) -> None:
        for pid in pids:
            self._workers.setdefault(pid, (0.0, 0.0))

    def _poll(self) -> None:
        elapsed, own = now() - self._polled, time.process_time()
        if elapsed < _SHORTEST_PERIOD:
            return
        uses = [use for pid in list(self._workers) if (use := self._since_last_poll(pid))]
        cores, read = sum(use.seconds for use in uses) / elapsed, sum(use.read for use in uses) / elapsed
        runnable, on_disk = sum(use.runnable for use in uses), sum(use.on_disk for use in uses)
        row = now(), (own - self._own_seconds) / elapsed, len(uses), cores, runnable, on_disk, read
        self._recorder.rows["cpu"].append(row)
        self._recorder.rows["resident"].append((now(), self._process.memory_info().rss / 2**20))
        self._polled, self._own_seconds = now(), own

    def _since_last_poll(self, pid: int) -> _Use | None:
        seconds_before, read_before = self._workers.pop(pid)
        try:
            worker: Any = psutil.Process(pid)
            with worker.oneshot():
                seconds, status = sum(worker.cpu_times()[:2]), worker.status()
                read = worker.io_counters().read_bytes if hasattr(worker, "io_counters") else math.nan
        except (psutil.Error, ValueError):
            return None
        self._workers[pid] = seconds, read
        runnable = psutil.LINUX and status == psutil.STATUS_RUNNING  # elsewhere a process that sleeps reads so too
        return _Use(seconds - seconds_before, read - read_before, runnable, status == psutil.STATUS_DISK_SLEEP)
