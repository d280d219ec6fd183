"""The recorded times of a process's steps, batches, model calls and collectives."""

from dataclasses import dataclass

import numpy as np

from gpuwatch.recording.contents import Table
from gpuwatch.recording.facts import CPU, Series


@dataclass(frozen=True, eq=False)
class Events:
    """One series. Not every event has a recorded time: where `counts` skips, the rest count as evenly spaced."""

    series: Series
    times: np.ndarray
    counts: np.ndarray

    @property
    def total(self) -> int:
        return int(self.counts[-1])

    @property
    def in_view(self) -> int:
        """How many events were read. That is less than `total` if only the end of a long run was read."""
        return int(self.counts[-1] - self.counts[0]) + 1

    @property
    def longest_gap(self) -> float:
        return float(np.diff(self.times).max(initial=0))

    def count_at(self, time: float | np.ndarray) -> np.ndarray:
        return np.interp(time, self.times, self.counts, left=0)


class AllEvents(list[Events]):
    def __init__(self, marks: Table, series: dict[int, Series]) -> None:
        for number in filter(series.__contains__, np.flatnonzero(np.bincount(marks["series"])).tolist()):
            rows = np.flatnonzero(marks["series"] == number)
            self.append(Events(series[number], marks["time"][rows], marks["count"][rows].astype(np.int32)))

    def of(self, *kinds: str) -> list[Events]:
        return [events for events in self if events.series.kind in kinds]

    @property
    def has_cpu_optimizer(self) -> bool:
        return any(steps.series.devices == [CPU] for steps in self.of("step"))
