"""Counts events that show progress, and keeps the times of as many as the recording has room for."""

import heapq
from collections import deque
from collections.abc import Callable
from typing import Any

from gpuwatch.capture.core.process_info import now
from gpuwatch.capture.core.recorder import Recorder, drain
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, Series

_MAX_SERIES = 512
_ROWS_PER_FLUSH = {True: 100, False: 60}  # by whether the series is a meeting of ranks
_FEWEST_ROWS = 8
_UNTHINNED_EVENTS = 200


class Counter:
    def __init__(self, fact: Series) -> None:
        self.fact = fact
        self.times: deque[float] = deque()
        self.flushed = 0

    def mark(self) -> None:
        self.times.append(now())


class EventCounters:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._counters: list[Counter] = []
        self.latest = now()  # of the marks that were flushed
        self.on_new_series: list[Callable[[Series], object]] = []
        recorder.before_flush(sources.STEPS, self._flush)

    def counter(self, **details: Any) -> Counter:
        counter = Counter(Series(id=len(self._counters), **details))
        if len(self._counters) == _MAX_SERIES:
            counter.times = deque(maxlen=0)
            return counter
        self._counters.append(counter)
        self._recorder.add(counter.fact)
        for listener in self.on_new_series:
            listener(counter.fact)
        return counter

    def _flush(self) -> None:
        for meetings, room in _ROWS_PER_FLUSH.items():
            active = [each for each in self._counters if each.times and (each.fact.kind == COLLECTIVE) == meetings]
            for counter in active:
                times = drain(counter.times)
                keep = max(room // len(active), _FEWEST_ROWS, _UNTHINNED_EVENTS - counter.flushed)
                rows = ((times[i], counter.fact.id, (counter.flushed + i + 1) % 2**32) for i in thin(times, keep))
                self._recorder.rows["marks"].extend(rows)
                counter.flushed += len(times)
                self.latest = max(self.latest, times[-1])


def thin(times: list[float], keep: int) -> list[int]:
    """Keeps both ends of the longest gaps, so that what is dropped lies evenly between what is kept."""
    if len(times) <= keep:
        return list(range(len(times)))
    gaps = heapq.nlargest(keep // 2 - 1, range(1, len(times)), key=lambda i: times[i] - times[i - 1])
    return sorted({0, len(times) - 1, *gaps, *(i - 1 for i in gaps)})
