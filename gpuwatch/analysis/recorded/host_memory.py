"""How much of a host's memory was in use when a run ended."""

from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process

MIB = 2**20
_LAST_SECONDS = 40.0  # torchrun may take 30 s to end the other ranks
_NEARLY_FULL, _NOTABLE_GROWTH = 0.9, 1.2


@dataclass(frozen=True)
class HostMemory:
    used: float  # bytes, at the highest of the last readings
    limit: float  # the host's, or a cgroup's
    kills: int | None  # by the out-of-memory killer in those last moments; None if they were not counted to the end

    @property
    def ran_out(self) -> bool:
        return bool(self.kills) or (self.kills is None and self.used >= _NEARLY_FULL * self.limit)

    def describe(self) -> str:
        used = f"{words.size(self.used)} ({words.percent(self.used / self.limit)})"
        return f"Near the end, {used} of the host's memory was in use, against a limit of {words.size(self.limit)}."


def find_host_memory(job: Job, host: str) -> HostMemory | None:
    readers = [each for each in job.all_processes if each.host == host and len(each.tables["host_memory"]["time"])]
    if not readers:
        return None
    reader = max(readers, key=lambda each: each.end)
    table = reader.tables["host_memory"]
    first = max(int(np.searchsorted(table["time"], table["time"][-1] - _LAST_SECONDS)) - 1, 0)
    peak = first + int(table["used"][first:].argmax())
    kills = float(table["kills"][-1] - table["kills"][first])
    counted = reader.has_ended and np.isfinite(kills)
    return HostMemory(
        float(table["used"][peak]) * MIB, float(table["limit"][peak]) * MIB, int(kills) if counted else None
    )


def resident_growth(process: Process) -> tuple[float, float] | None:
    """The process's bytes just after its first step and at its end, if they grew much in between."""
    table, steps = process.tables["resident"], process.events.of("step", "marked", "forward")
    sizes = table["mib"][table["time"] > min((events.times[0] for events in steps), default=np.inf)]
    grew = len(sizes) > 1 and sizes[-1] > _NOTABLE_GROWTH * sizes[0]
    return (float(sizes[0]) * MIB, float(sizes[-1]) * MIB) if grew else None
