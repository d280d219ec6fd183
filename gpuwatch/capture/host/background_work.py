"""While a process makes no step and uses no CPU, records whether work goes on for it elsewhere.

A script that waits for a pool of workers, or copies files, looks just like one that hangs. Only this tells them apart.
"""

import contextlib
import time
from typing import Any

import psutil

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.recording import folder, sources

_QUIET_SECONDS, _QUIET_CORES = 2.0, 0.3
_READINGS_PER_WAIT = 10  # listing the children reads every process of the host, so a long wait gets fewer readings
_LONGEST_PERIOD = 30.0


class BackgroundWork:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._process, self._started = recorder, psutil.Process(), now()
        self._checked, self._own_seconds = now(), time.process_time()
        self._read_at: float | None = None
        self._children: dict[int, tuple[float, int]] = {}  # CPU seconds and bytes moved, by PID
        self._own = 0.0, 0
        recorder.before_flush(sources.CPU_USE, self._check)

    def _check(self) -> None:
        cores = (time.process_time() - self._own_seconds) / max(now() - self._checked, 1e-3)
        waited = now() - max(self._recorder.counters.latest, self._started)
        if waited < _QUIET_SECONDS or cores > _QUIET_CORES:
            self._read_at = None
        elif self._read_at is None or now() - self._read_at > min(waited / _READINGS_PER_WAIT, _LONGEST_PERIOD):
            self._read()
        self._checked, self._own_seconds = now(), time.process_time()

    def _read(self) -> None:
        own, children = self._read_own(), {}
        ranks = folder.recorded_pids(self._recorder.run)  # ranks record themselves, and use CPU while they wait
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.pid not in ranks:
                    children[child.pid] = sum(child.cpu_times()[:4]), _bytes_moved(child)
        if self._read_at is not None:
            changes = [(own, self._own), *((use, self._children.get(pid, (0.0, 0))) for pid, use in children.items())]
            seconds, moved = (sum(new[n] - old[n] for new, old in changes) for n in range(2))
            elapsed = now() - self._read_at
            self._recorder.rows["background"].append((now(), seconds / elapsed, moved / elapsed))
        # Read again, so that what listing the children has read does not count.
        self._read_at, self._own, self._children = now(), self._read_own(), children

    def _read_own(self) -> tuple[float, int]:
        """The CPU seconds of the children that have ended, and the bytes that this process has moved."""
        return sum(self._process.cpu_times()[2:4]), _bytes_moved(self._process)


def _bytes_moved(process: Any) -> int:
    """Counts reads and writes of any file or pipe, cached or not. It works only on Linux."""
    try:
        counters = process.io_counters()
        return counters.read_chars + counters.write_chars
    except (AttributeError, ValueError):
        return 0
