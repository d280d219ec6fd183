"""Puts the hosts of a job on one clock, by the ends of their ranks' steps."""

import functools
from collections import defaultdict

import numpy as np

from gpuwatch.analysis.recorded.events import Events
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.facts import COLLECTIVE

_CLOCK_BLOCK = 200


def clock_offsets(ranks: list[Process]) -> dict[str, float]:
    return {name: float(np.median(_leads(host, ranks[0])[1])) for name, host in _by_host(ranks).items()}


def remove_drift(ranks: list[Process]) -> None:
    """Clocks that are not synchronized drift by seconds a day, which would look like a straggler."""
    for host in list(_by_host(ranks).values())[1:]:
        times, leads = _leads(host, ranks[0])
        if blocks := len(times) // _CLOCK_BLOCK:
            middles, drift = (np.median(v[: blocks * _CLOCK_BLOCK].reshape(blocks, -1), axis=1) for v in (times, leads))
            for process in host:
                process.correct_times(functools.partial(np.interp, xp=middles, fp=drift))


def _by_host(ranks: list[Process]) -> dict[str, list[Process]]:
    hosts = defaultdict(list)
    for process in ranks:
        hosts[process.host].append(process)
    return hosts


def _leads(host: list[Process], reference: Process) -> tuple[np.ndarray, np.ndarray]:
    """When this host ended each step, and by how much its clock was then ahead of the reference's.

    Every rank leaves a step's all-reduce at once, however late it came, so steps end together.
    """

    def steps(process: Process) -> Events | None:
        return max(process.events.of("step") or process.events.of(COLLECTIVE), key=lambda e: e.total, default=None)

    ours, theirs = steps(host[0]), steps(reference)
    if ours and theirs:
        _, here, there = np.intersect1d(ours.counts, theirs.counts, assume_unique=True, return_indices=True)
        if len(here):
            return ours.times[here], ours.times[here] - theirs.times[there]
    if (our_group := host[0].process_group) and (their_group := reference.process_group):
        return np.zeros(1), np.array([host[0].at(our_group.time) - reference.at(their_group.time)])
    return np.zeros(1), np.zeros(1)
