"""Works out from their arrival times how long ranks waited for each other, and for whom."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.phases import Phase, Phases
from gpuwatch.analysis.program import Events, Program
from gpuwatch.analysis.samples import Samples

_JITTER_SECONDS, _JITTER_SHARE = 0.005, 0.1
_BLOCK_SECONDS, _BETWEEN_PROBES = 5.0, 0.15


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

    A host that arrives last while its GPU still has work holds nobody up. So only its idle time counts, and the time
    in which it evaluates while another rank does not.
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


class _Meetings:
    """One kind of collective in one group. Each array has a value for each meeting that some rank has a mark of."""

    def __init__(self, arrivals: dict[Program, Events], phases: Phases) -> None:
        self._arrivals = arrivals
        recorded = np.zeros(min(events.total for events in arrivals.values()) + 1, bool)
        for events in arrivals.values():
            recorded[events.counts[events.counts < len(recorded)]] = True
        self._numbers = numbers = np.flatnonzero(recorded).astype(np.int32)
        # Where a mark was thinned out, its recorded neighbours bound it, and only a certain wait is counted.
        self.full, self.last_comer = np.full(len(numbers), -np.inf), np.zeros_like(numbers)
        for index, events in enumerate(arrivals.values()):
            not_before = events.times[np.maximum(np.searchsorted(events.counts, numbers, "right") - 1, 0)]
            self.last_comer[not_before > self.full] = index
            self.full = np.maximum(self.full, not_before)
        loop_start = min((start for start, _ in phases.spans(Phase.STEADY)), default=np.inf)
        self.previous = np.concatenate([np.minimum(self.full[:1], loop_start), self.full[:-1]])
        self.delays = self.full - functools.reduce(np.minimum, map(self.arrival_of, arrivals))
        periods = np.diff(self.full) / np.diff(numbers)
        jitter = max(_JITTER_SECONDS, _JITTER_SHARE * np.median(periods)) if len(periods) else _JITTER_SECONDS
        self.delayed = (self.delays > jitter) & phases.in_loop(self.full)

    def arrival_of(self, program: Program) -> np.ndarray:
        events = self._arrivals[program]
        return np.clip(events.times[np.searchsorted(events.counts, self._numbers)], self.previous, self.full)


def _add_meetings(
    waits: Waits, arrivals: dict[Program, Events], samples: dict[Program, Samples], idle: dict[Program, np.ndarray]
) -> None:
    programs = list(arrivals)
    meetings = _Meetings(arrivals, samples[programs[0]].phases)
    evaluates_least = min((samples[program].phases for program in programs), key=lambda p: p.seconds(Phase.EVALUATION))
    density = np.ones(len(meetings.full))
    for index in np.unique(meetings.last_comer[meetings.delayed]).tolist():
        program, rows = programs[index], meetings.delayed & (meetings.last_comer == index)
        late = Lateness(meetings.previous[rows], meetings.full[rows], meetings.delays[rows])
        if program in idle:
            density[rows] = _share_in_vain(late, samples[program], idle[program], evaluates_least)
        late = Lateness(late.starts, late.ends, late.delays * density[rows])
        waits.late[program] = max(waits.late.get(program, late), late, key=lambda each: each.seconds)
    for index, program in enumerate(programs):
        if (rows := meetings.delayed & (meetings.last_comer != index)).any():
            starts, ends = meetings.arrival_of(program)[rows], meetings.full[rows]
            seconds = _waited(samples[program], idle.get(program), starts, ends, density[rows])
            waits.waiting[program] = np.maximum(waits.waiting.get(program, seconds), seconds)


def _share_in_vain(late: Lateness, samples: Samples, idle: np.ndarray, peer: Phases) -> np.ndarray:
    """Of each delay: how much of it the late rank's GPU did none of the work that the ranks have in common."""
    own, peers = (phases.between(Phase.EVALUATION, late.starts, late.ends) for phases in (samples.phases, peer))
    idled = samples.sum_between(idle, late.starts, late.ends)
    # A long pause that made nobody wait at its own meeting must not explain the delays at other ones.
    in_vain = np.minimum(idled, late.delays + _BETWEEN_PROBES) + np.clip(own - peers, 0, late.delays)
    # Summed over several meetings, since a step may be shorter than the time between two probes.
    blocks = (late.ends // _BLOCK_SECONDS).astype(np.int64).clip(0)
    return np.clip(np.bincount(blocks, in_vain)[blocks] / np.bincount(blocks, late.delays)[blocks], 0, 1)


def _waited(
    samples: Samples, idle: np.ndarray | None, starts: np.ndarray, ends: np.ndarray, density: np.ndarray
) -> np.ndarray:
    seconds = samples.overlap(starts, ends, density)
    if idle is None:
        return seconds
    # A GPU with nothing to do, in a collective that a peer has not reached, waits whatever that peer's GPU does.
    blocked = np.minimum(samples.overlap(starts, ends), idle) * (samples.activity == Activity.COMMUNICATION)
    return np.maximum(seconds, blocked)
