"""Records how much CPU this process and its loader workers use, and whether the workers wait for the disk."""

from __future__ import annotations

import math
import time
from typing import Any

from gpuwatch.capture.process import now
from gpuwatch.capture.recorder import Recorder


class CpuUse:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._workers: dict[int, tuple[float, float]] = {}  # CPU seconds and bytes read, by PID
        self._polled, self._own_seconds = now(), time.process_time()
        recorder.poll("CPU use", self._poll)

    def follow(self, pid: int) -> None:
        self._workers.setdefault(pid, (0.0, 0.0))

    def _poll(self) -> None:
        elapsed, own = now() - self._polled, time.process_time()
        if elapsed < 0.2:
            return
        used = [each for pid in list(self._workers) if (each := self._since_last_poll(pid))]
        seconds, on_disk, read = (sum(each[column] for each in used) for column in range(3))
        row = now(), (own - self._own_seconds) / elapsed, len(used), seconds / elapsed, on_disk, read / elapsed
        self._recorder.rows["cpu"].append(row)
        self._polled, self._own_seconds = now(), own

    def _since_last_poll(self, pid: int) -> tuple[float, bool, float] | None:
        import psutil

        seconds_before, read_before = self._workers.pop(pid)
        try:
            worker: Any = psutil.Process(pid)
            with worker.oneshot():
                seconds, on_disk = sum(worker.cpu_times()[:2]), worker.status() == psutil.STATUS_DISK_SLEEP
                read = worker.io_counters().read_bytes if hasattr(worker, "io_counters") else math.nan
        except (psutil.Error, ValueError):
            return None
        self._workers[pid] = seconds, read
        return seconds - seconds_before, on_disk, read - read_before
