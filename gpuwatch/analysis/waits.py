"""Works out from their arrival times how long ranks waited for each other, and for whom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuwatch.analysis.phases import Phase
from gpuwatch.analysis.program import Events, Program
from gpuwatch.analysis.samples import Samples

_JITTER_SECONDS, _JITTER_SHARE = 0.005, 0.1


@dataclass(eq=False)
class Waits:
    """Seconds, for each of a rank's probes."""

    waiting: dict[Program, np.ndarray] = field(default_factory=dict)
    holding_up: dict[Program, np.ndarray] = field(default_factory=dict)  # it came last, and another was waiting
    delays: dict[Program, list[float]] = field(default_factory=lambda: defaultdict(list))  # one for each such meeting


def find_waits(samples: dict[Program, Samples], idle: dict[Program, np.ndarray]) -> Waits:
    """`idle` has the seconds in which a rank's GPU had nothing queued, where that was measured.

    A host that arrives last while its GPU still has work holds nobody up, so only its idle time counts.
    """
    meetings: dict[tuple[str, str], dict[Program, Events]] = defaultdict(dict)
    for program in samples:
        for events in program.events_of("meeting"):
            meetings[events.series.label, events.series.ranks][program] = events
    waits = Waits()
    for arrivals in meetings.values():
        if len(arrivals) > 1:
            _add_meetings(waits, arrivals, samples, idle)
    return waits


def _add_meetings(
    waits: Waits, arrivals: dict[Program, Events], samples: dict[Program, Samples], idle: dict[Program, np.ndarray]
) -> None:
    programs = list(arrivals)
    numbers = np.unique(np.concatenate([events.counts for events in arrivals.values()]))
    numbers = numbers[numbers <= min(events.total for events in arrivals.values())]
    # Where a mark was thinned out, its recorded neighbours bound it, and only a certain wait is counted.
    latest, last = np.full(len(numbers), -np.inf), np.zeros_like(numbers)
    for index, events in enumerate(arrivals.values()):
        not_before = events.times[np.maximum(np.searchsorted(events.counts, numbers, "right") - 1, 0)]
        last[not_before > latest] = index
        latest = np.maximum(latest, not_before)
    previous = np.concatenate([[-np.inf], latest[:-1]])
    periods = np.diff(latest) / np.diff(numbers)
    jitter = max(_JITTER_SECONDS, _JITTER_SHARE * np.median(periods)) if len(periods) else _JITTER_SECONDS

    def since(program: Program) -> np.ndarray:
        events = arrivals[program]
        return np.clip(events.times[np.searchsorted(events.counts, numbers)], previous, latest)

    first = latest.copy()
    for program in programs:
        np.minimum(first, since(program), out=first)
    counted = (latest - first > jitter) & (samples[programs[0]].phases.at(latest) == Phase.STEADY)
    density = np.ones(len(numbers))
    for index in np.unique(last[counted]).tolist():
        program, rows = programs[index], counted & (last == index)
        probes, starts, ends = samples[program], first[rows], latest[rows]
        if program in idle:
            density[rows] = np.clip(probes.sum_between(idle[program], starts, ends) / (ends - starts), 0, 1)
        _merge(waits.holding_up, program, probes.overlap(starts, ends, density[rows]))
        waits.delays[program] += ((ends - starts) * density[rows]).tolist()
    for index, program in enumerate(programs):
        rows = counted & (last != index)
        _merge(waits.waiting, program, samples[program].overlap(since(program)[rows], latest[rows], density[rows]))


def _merge(totals: dict[Program, np.ndarray], program: Program, seconds: np.ndarray) -> None:
    """One delay shows in every collective that follows it, so the most counts and not the sum."""
    totals[program] = np.maximum(totals[program], seconds) if program in totals else seconds
