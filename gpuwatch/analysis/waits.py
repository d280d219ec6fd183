"""Works out from their arrival times how long ranks waited for each other, and for whom."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuwatch.analysis.phases import Phase
from gpuwatch.analysis.program import Events, Program
from gpuwatch.analysis.samples import Samples

_JITTER_SECONDS, _JITTER_SHARE = 0.005, 0.1
_BLOCK_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class Lateness:
    """The meetings to which one rank came last, each with the time since the meeting before."""

    starts: np.ndarray
    ends: np.ndarray
    delays: np.ndarray  # how long it kept the first rank waiting

    @property
    def seconds(self) -> float:
        return float(self.delays.sum())


@dataclass(eq=False)
class Waits:
    """One delay shows in every kind of collective that follows it, so these hold the most, and not the sum."""

    waiting: dict[Program, np.ndarray] = field(default_factory=dict)  # seconds, for each of a rank's probes
    late: dict[Program, Lateness] = field(default_factory=dict)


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
    recorded = np.zeros(min(events.total for events in arrivals.values()) + 1, bool)
    for events in arrivals.values():
        recorded[events.counts[events.counts < len(recorded)]] = True
    numbers = np.flatnonzero(recorded).astype(np.int32)
    # Where a mark was thinned out, its recorded neighbours bound it, and only a certain wait is counted.
    latest, last = np.full(len(numbers), -np.inf), np.zeros_like(numbers)
    for index, events in enumerate(arrivals.values()):
        not_before = events.times[np.maximum(np.searchsorted(events.counts, numbers, "right") - 1, 0)]
        last[not_before > latest] = index
        latest = np.maximum(latest, not_before)
    previous = np.concatenate([latest[:1], latest[:-1]])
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
        starts, ends, delays = previous[rows], latest[rows], (latest - first)[rows]
        if program in idle:
            # Summed over several meetings, since a step may be shorter than the time between two probes.
            blocks = (ends // _BLOCK_SECONDS).astype(np.int64).clip(0)
            idled = np.bincount(blocks, samples[program].sum_between(idle[program], starts, ends))
            density[rows] = np.clip(idled[blocks] / np.bincount(blocks, delays)[blocks], 0, 1)
        lateness = Lateness(starts, ends, delays * density[rows])
        waits.late[program] = max(waits.late.get(program, lateness), lateness, key=lambda each: each.seconds)
    for index, program in enumerate(programs):
        if (rows := counted & (last != index)).any():
            seconds = samples[program].overlap(since(program)[rows], latest[rows], density[rows])
            waits.waiting[program] = np.maximum(waits.waiting.get(program, seconds), seconds)
