"""Works out from their arrival times how long ranks waited for each other, and for whom."""

import functools
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpuwatch.analysis.recorded.events import Events
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.analysis.timing.phases import Phase, Phases
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import COLLECTIVE

_JITTER_SECONDS, _JITTER_SHARE = 0.005, 0.1
_BLOCK_SECONDS, _BETWEEN_SAMPLES = 5.0, 0.15


@dataclass(frozen=True, eq=False)
class Lateness:
    """The collectives to which one rank came last, each with the time since the collective before."""

    starts: np.ndarray
    ends: np.ndarray
    delays: np.ndarray  # how long it kept the first rank waiting
    on_gpu: bool = False  # it was timed there, and the host's arrivals do not show it

    @property
    def seconds(self) -> float:
        return float(self.delays.sum())


@dataclass(eq=False)
class Waits:
    """One delay shows in every kind of collective that follows it, so these hold the maximum and not the sum."""

    waiting: dict[Process, np.ndarray] = field(default_factory=dict)  # seconds, for each of a rank's samples
    late: dict[Process, Lateness] = field(default_factory=dict)
    # These are known only where the GPUs' waits were timed: the seconds of communication that no compute hid, for
    # each sample, and the totals of that and of the waiting, by operation and stack.
    traffic: dict[Process, np.ndarray] = field(default_factory=dict)
    waiting_by_call: dict[Process, dict[tuple[str, int], float]] = field(default_factory=dict)
    traffic_by_call: dict[Process, dict[tuple[str, int], float]] = field(default_factory=dict)

    def share(self, samples: Samples) -> float:
        """The share of steady training in which this rank waited."""
        waited = self.waiting.get(samples.process)
        return 0.0 if waited is None else float(waited[samples.steady].sum() / samples.seconds[samples.steady].sum())


def find_waits(samples: dict[Process, Samples], idle: dict[Process, np.ndarray]) -> Waits:
    """`idle` has the seconds in which a rank's GPU had nothing queued, where that was measured.

    A host that arrives last while its GPU still has work delays nobody. So only its idle time counts, and the time
    in which it evaluates while another rank does not.
    """
    collectives: dict[tuple[str, str], dict[Process, Events]] = defaultdict(dict)
    for process in samples:
        for events in process.events.of(COLLECTIVE):
            collectives[events.series.label, events.series.ranks][process] = events
    waits = Waits()
    for arrivals in collectives.values():
        if len(arrivals) > 1:
            _add_collectives(waits, arrivals, samples, idle)
    return waits


class _Collectives:
    """One kind of collective in one group. Each array has a value for each collective that some rank recorded."""

    def __init__(self, arrivals: dict[Process, Events], phases: Phases) -> None:
        self._arrivals = arrivals
        recorded = np.zeros(min(events.total for events in arrivals.values()) + 1, bool)
        for events in arrivals.values():
            recorded[events.counts[events.counts < len(recorded)]] = True
        self._numbers = numbers = np.flatnonzero(recorded).astype(np.int32)
        # Not every arrival is recorded. A missing one lies between its neighbours, and only a sure wait is counted.
        self.full, self.last_rank = np.full(len(numbers), -np.inf), np.zeros_like(numbers)
        for index, events in enumerate(arrivals.values()):
            not_before = events.times[np.maximum(np.searchsorted(events.counts, numbers, "right") - 1, 0)]
            self.last_rank[not_before > self.full] = index
            self.full = np.maximum(self.full, not_before)
        loop_start = min((start for start, _ in phases.spans(Phase.STEADY)), default=np.inf)
        self.previous = np.concatenate([np.minimum(self.full[:1], loop_start), self.full[:-1]])
        self.delays = self.full - functools.reduce(np.minimum, map(self.arrival_of, arrivals))
        periods = np.diff(self.full) / np.diff(numbers)
        jitter = max(_JITTER_SECONDS, _JITTER_SHARE * np.median(periods)) if len(periods) else _JITTER_SECONDS
        self.delayed = (self.delays > jitter) & phases.in_loop(self.full)

    def arrival_of(self, process: Process) -> np.ndarray:
        events = self._arrivals[process]
        return np.clip(events.times[np.searchsorted(events.counts, self._numbers)], self.previous, self.full)


def _add_collectives(
    waits: Waits, arrivals: dict[Process, Events], samples: dict[Process, Samples], idle: dict[Process, np.ndarray]
) -> None:
    processes = list(arrivals)
    collectives = _Collectives(arrivals, samples[processes[0]].phases)
    evaluates_least = min((samples[process].phases for process in processes), key=lambda p: p.seconds(Phase.EVALUATION))
    density = np.ones(len(collectives.full))
    for index in np.unique(collectives.last_rank[collectives.delayed]).tolist():
        process, rows = processes[index], collectives.delayed & (collectives.last_rank == index)
        late = Lateness(collectives.previous[rows], collectives.full[rows], collectives.delays[rows])
        if process in idle:
            density[rows] = _wasted_share(late, samples[process], idle[process], evaluates_least)
        late = Lateness(late.starts, late.ends, late.delays * density[rows])
        waits.late[process] = max(waits.late.get(process, late), late, key=lambda each: each.seconds)
    for index, process in enumerate(processes):
        if (rows := collectives.delayed & (collectives.last_rank != index)).any():
            starts, ends = collectives.arrival_of(process)[rows], collectives.full[rows]
            seconds = _waited(samples[process], idle.get(process), starts, ends, density[rows])
            waits.waiting[process] = np.maximum(waits.waiting.get(process, seconds), seconds)


def _wasted_share(late: Lateness, samples: Samples, idle: np.ndarray, peer: Phases) -> np.ndarray:
    """The share of each delay in which the late rank's GPU did none of the work that all ranks share."""
    own, peers = (phases.between(Phase.EVALUATION, late.starts, late.ends) for phases in (samples.phases, peer))
    idled = samples.sum_between(idle, late.starts, late.ends)
    # A long pause that made nobody wait at its own collective must not explain the delays at other ones.
    wasted = np.minimum(idled, late.delays + _BETWEEN_SAMPLES) + np.clip(own - peers, 0, late.delays)
    # Summed over several collectives, since a step may be shorter than the time between two samples.
    blocks = (late.ends // _BLOCK_SECONDS).astype(np.int64).clip(0)
    return np.clip(np.bincount(blocks, wasted)[blocks] / np.bincount(blocks, late.delays)[blocks], 0, 1)


def _waited(
    samples: Samples, idle: np.ndarray | None, starts: np.ndarray, ends: np.ndarray, density: np.ndarray
) -> np.ndarray:
    seconds = samples.overlap(starts, ends, density)
    if idle is None:
        return seconds
    # An idle GPU in a collective that another rank has not reached is waiting, even if that rank's GPU is busy.
    blocked = np.minimum(samples.overlap(starts, ends), idle) * (samples.activity == Activity.COMMUNICATION)
    return np.maximum(seconds, blocked)
