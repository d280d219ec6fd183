"""Counts events that show progress, and keeps the times of as many as the recording has room for."""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Any

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.threads import drain
from gpuwatch.recording.facts import COLLECTIVE, Series
from gpuwatch.recording.writer import Row

_MAX_SERIES = 512
_ROWS_PER_FLUSH = {True: 100, False: 60}  # for collectives, and for all other events
_FEWEST_ROWS = 8
_UNTHINNED_EVENTS = 200


class EventCounter:
    def __init__(self, fact: Series) -> None:
        self.fact = fact
        self.times: deque[float] = deque()
        self.flushed = 0

    def count(self) -> None:
        self.times.append(now())


class EventCounters:
    def __init__(self, add_fact: Callable[[Series], object], rows: deque[Row]) -> None:
        self._rows = rows
        self._counters: list[EventCounter] = []
        self.latest = 0.0  # the time of the latest event that was flushed
        self.on_new_series = [add_fact]

    def new(self, **details: Any) -> EventCounter:
        counter = EventCounter(Series(id=len(self._counters), **details))
        if len(self._counters) == _MAX_SERIES:
            counter.times = deque(maxlen=0)
            return counter
        self._counters.append(counter)
        for listener in self.on_new_series:
            listener(counter.fact)
        return counter

    def flush(self) -> None:
        for collective, room in _ROWS_PER_FLUSH.items():
            active = [each for each in self._counters if each.times and (each.fact.kind == COLLECTIVE) == collective]
            for counter in active:
                times = drain(counter.times)
                keep = max(room // len(active), _FEWEST_ROWS, _UNTHINNED_EVENTS - counter.flushed)
                rows = ((times[i], counter.fact.id, (counter.flushed + i + 1) % 2**32) for i in thin(times, keep))
                self._rows.extend(rows)
                counter.flushed += len(times)
                self.latest = max(self.latest, times[-1])


def thin(times: list[float], keep: int) -> list[int]:
    """Keeps both ends of the longest gaps, so that the dropped events are about evenly spaced."""
    if len(times) <= keep:
        return list(range(len(times)))
    gaps = heapq.nlargest(keep // 2 - 1, range(1, len(times)), key=lambda i: times[i] - times[i - 1])
    return sorted({0, len(times) - 1, *gaps, *(i - 1 for i in gaps)})
