"""Splits the time for which each GPU stood still in collectives into waiting for a late rank, and traffic.

The rank that arrives last waits for nobody. So the shortest time of any rank is the collective's traffic, and what a
rank spent beyond that is its wait.
"""

import functools
from collections import defaultdict

import numpy as np

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.timing.rank_waits import Lateness, Waits
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.contents import Table, select
from gpuwatch.recording.facts import TimedCollective

_BLOCK_SECONDS, _JITTER_SECONDS = 20.0, 0.0005
_TIMED_SOME, _EXPLAINS_MOST = 0.25, 0.7


def add_gpu_waits(waits: Waits, samples: dict[Process, Samples], idle: dict[Process, np.ndarray]) -> None:
    """The hosts' arrivals stay in use for waits that the events miss, as in a barrier or a group on the CPU."""
    kinds: dict[tuple[str, str, str], dict[Process, Table]] = defaultdict(dict)
    for process in samples:
        table = process.tables["collective_times"]
        for kind in process.facts.all(TimedCollective):
            if (rows := table["kind"] == kind.id).any():
                kinds[kind.operation, kind.group, kind.ranks][process] = select(table, rows)
    parts: dict[Process, list[Table]] = defaultdict(list)
    for (operation, *_), tables in kinds.items():
        for process, part in _compare_ranks(tables).items() if len(tables) > 1 else ():
            parts[process].append(part)
            in_loop = select(part, samples[process].phases.in_loop(part["time"]))
            stacks, rows = np.unique(in_loop["stack"], return_inverse=True)
            for column, by_call in (("traffic", waits.traffic_by_call), ("waiting", waits.waiting_by_call)):
                totals = by_call.setdefault(process, defaultdict(float))
                for stack, seconds in zip(stacks.tolist(), np.bincount(rows, in_loop[column]).tolist(), strict=True):
                    totals[operation, stack] += seconds
    for process in parts.keys() & idle.keys():
        own = samples[process]
        table = {name: np.concatenate([part[name] for part in parts[process]]) for name in parts[process][0]}
        table = select(table, np.argsort(table["time"]))
        busy = own.seconds - idle[process]
        waiting = _spread(own, table["time"] - table["traffic"], table["waiting"], busy)
        by_arrivals = waits.waiting.get(process, np.zeros_like(waiting))
        if waiting[own.in_loop].sum() >= _TIMED_SOME * by_arrivals[own.in_loop].sum():
            nothing_queued = own.table["asked"] == own.table["empty"]
            waits.waiting[process] = np.maximum(waiting, by_arrivals * nothing_queued)
        waits.traffic[process] = _spread(own, table["time"], table["traffic"], np.maximum(busy - waiting, 0))
        late = _lateness(own, table)
        if late.seconds * _EXPLAINS_MOST > (waits.late[process].seconds if process in waits.late else 0):
            waits.late[process] = late


def _compare_ranks(tables: dict[Process, Table]) -> dict[Process, Table]:
    """Keeps the waits that every rank timed. Their seconds are scaled up to stand for the untimed ones too."""
    common = functools.reduce(np.intersect1d, (table["number"] for table in tables.values()))
    shared = [select(each, np.intersect1d(each["number"], common, return_indices=True)[1]) for each in tables.values()]
    seconds, weight = (
        np.array([each["seconds"] for each in shared]),
        np.max([each["weight"] for each in shared], axis=0),
    )
    traffic, last = seconds.min(axis=0), seconds.argmin(axis=0)
    delay = seconds.max(axis=0) - traffic
    return {
        process: {
            "time": table["time"],
            "stack": table["stack"],
            "traffic": traffic * weight,
            "waiting": (table["seconds"] - traffic) * weight,
            "delay": delay * weight * ((last == index) & (delay > _JITTER_SECONDS)),
        }
        for index, (process, table) in enumerate(zip(tables, shared, strict=True))
    }


def _spread(samples: Samples, ends: np.ndarray, lengths: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Gives each sample its part of these intervals, up to its room. What does not fit goes to nearby samples."""

    def elapsed_since(times: np.ndarray) -> np.ndarray:
        times = np.sort(times)
        passed = np.searchsorted(times, samples.edges)
        return passed * samples.edges - np.concatenate([[0], np.cumsum(times)])[passed]

    wanted = np.maximum(np.diff(elapsed_since(ends - lengths) - elapsed_since(ends)), 0)
    given = np.minimum(wanted, room)
    blocks = (samples.time // _BLOCK_SECONDS).astype(np.int64).clip(0) * len(Phase) + samples.phase
    share = np.bincount(blocks, wanted - given) / np.maximum(np.bincount(blocks, room - given), 1e-9)
    return (given + (room - given) * np.minimum(share, 1)[blocks]).astype(np.float32)


def _lateness(samples: Samples, table: Table) -> Lateness:
    table = select(table, (table["delay"] > 0) & samples.phases.in_loop(table["time"]))
    ends = table["time"]
    starts = np.maximum(ends - 2 * table["delay"] - table["traffic"], np.concatenate([[0], ends])[:-1])
    return Lateness(starts, ends, table["delay"], on_gpu=True)
