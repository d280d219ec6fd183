"""Records the host's memory against its limit, and how many processes Linux has killed for lack of it."""

import math
from pathlib import Path

import psutil

from gpuwatch.capture.core import cgroups
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.recording import sources


def watch_host_memory(recorder: Recorder) -> None:
    def read() -> None:
        host, own_group = psutil.virtual_memory(), cgroups.memory()
        kills = cgroups.read_counters(Path("/proc/vmstat")).get("oom_kill", math.nan)
        limits = [(host.total - host.available, host.total), *own_group.limits]
        used, limit = min(limits, key=lambda pair: pair[1] - pair[0])
        kills = kills if own_group.kills is None else own_group.kills
        recorder.rows["host_memory"].append((now(), used / 2**20, limit / 2**20, kills))

    recorder.guard(sources.HOST_MEMORY, read)()  # kills are counted from here
    recorder.poll(sources.HOST_MEMORY, read)
