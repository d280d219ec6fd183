"""A process's samples, each with the time that it covers, its phase and what the host was doing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import TypeVar

import numpy as np

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import (
    GIL_HELD,
    INCLUDES_ITS_CALLEES,
    LAUNCHING,
    Activity,
    calling_frame,
    classify,
    copies_to_host,
)
from gpuwatch.analysis.timing.loop_source import Loops
from gpuwatch.analysis.timing.other_threads import OtherThreads
from gpuwatch.analysis.timing.phases import Phase, Phases
from gpuwatch.analysis.timing.transfers import count_transfers
from gpuwatch.recording.facts import Frame, Loader, Operands
from gpuwatch.recording.format import COUNTING_TRANSFERS, STACK_SAMPLES

K = TypeVar("K", bound=Hashable)

VERY_LATE = 0.02  # a sample this late was delayed by a long C call
_SHORTEST_SECONDS, _FEWEST_SAMPLES, _FEWEST_PASSES, _LONGEST_GAP = 1.0, 30, 2.5, 5.0


class Samples:
    """Each array has a value for each sample. A sample covers the time since the one before."""

    def __init__(self, process: Process, phases: Phases) -> None:
        self.process, self.phases = process, phases
        self.table = process.tables[STACK_SAMPLES]
        self.time, self.late, self.stack = self.table["time"], self.table["late"], self.table["stack"]
        self.edges = np.maximum.accumulate(np.concatenate([self.time[:1], self.time]))
        # A longer gap is a part of the recording that was lost, so no sample covers it.
        self.seconds = np.minimum(np.diff(self.edges), self.late + _LONGEST_GAP).astype(np.float32)
        middles = self.time - self.seconds / 2
        self.phase, self.in_loop = phases.at(middles), phases.in_loop(middles)
        self.steady, self.evaluating = self.phase == Phase.STEADY, self.phase == Phase.EVALUATION

        kinds = np.zeros((int(self.stack.max(initial=0)) + 2, 2), np.int8)  # the last row is for NONE
        may_follow_long_call, loops = np.zeros(len(kinds), bool), Loops(process)
        self.loops, self.operands, self.transfers = loops, process.facts.by_id(Operands), count_transfers(process)
        transfer_at = {(process.stacks.frames(each.fact.stack)[-1:], each.line): each for each in self.transfers[::-1]}
        self.counted_stacks: list[int] = []  # those at a transfer that was counted
        self._fetching_lines: dict[int, Frame] = {}
        for stack in np.flatnonzero(np.bincount(self.stack[self.stack >= 0])).tolist():
            frames = process.stacks.frames(stack)
            kinds[stack] = on_time, _ = classify(frames, self.operands.get(stack))
            may_follow_long_call[stack] = _may_follow_a_long_call(frames, on_time)
            transfer = transfer_at.get((frames[-1:], process.stacks.user_frame(stack)))
            if transfer and on_time not in INCLUDES_ITS_CALLEES:
                kinds[stack], may_follow_long_call[stack] = transfer.activity, False
                self.counted_stacks.append(stack)
            elif on_time == Activity.COPYING and copies_to_host(frames[-1]) and loops.repeats_in_a_step(frames[-1]):
                kinds[stack] = Activity.READING_VALUES
            elif on_time in (Activity.OTHER_PYTHON, Activity.FORWARD) and (line := loops.fetching_line(frames)):
                kinds[stack], self._fetching_lines[stack] = Activity.DATA_LOADING, line
                may_follow_long_call[stack] &= frames[-1].entering and frames[-2] == line
        self.activity = kinds[self.stack, (self.late > GIL_HELD).astype(np.int8)]
        self.after_long_call = (self.late > VERY_LATE) & may_follow_long_call[self.stack]
        self.activity[self.after_long_call] = Activity.OTHER_PYTHON
        self.counting_transfers = self.table["flags"] & COUNTING_TRANSFERS > 0
        self.threads = OtherThreads(process, self.seconds)
        collections = process.tables["collections"]
        self.collecting = self.overlap(collections["time"], collections["time"] + collections["seconds"])

    def queue_checked(self, device: int) -> np.ndarray:
        return self._is_set_for(device, "asked")

    def queue_empty(self, device: int) -> np.ndarray:
        return self._is_set_for(device, "empty")

    def _is_set_for(self, device: int, column: str) -> np.ndarray:
        return (self.table[column].astype(np.int64) >> min(device, 62) & 1).astype(bool)

    def overlap(self, starts: np.ndarray, ends: np.ndarray, density: np.ndarray | float = 1.0) -> np.ndarray:
        """The seconds of each sample's time that lie in these intervals, which are sorted and do not overlap."""
        if not len(starts) or not len(self.time):
            return np.zeros(len(self.time), np.float32)
        totals = np.cumsum((ends - starts) * density)
        knots = np.column_stack([starts, ends]).ravel()
        values = np.column_stack([totals - (ends - starts) * density, totals]).ravel()
        return np.diff(np.interp(self.edges, knots, values)).astype(np.float32)

    def sum_between(self, weights: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        if not len(self.time):
            return np.zeros(len(starts))
        totals = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])
        return np.interp(ends, self.edges, totals) - np.interp(starts, self.edges, totals)

    def where(self, stacks: Iterable[int]) -> np.ndarray:
        return np.isin(self.stack, list(stacks))

    @cached_property
    def passes(self) -> float:
        """How often the loop called the model, or if that is more often, made a step."""
        rows = np.flatnonzero(self.in_loop)
        ends = self.edges[[rows[0], rows[-1] + 1]] if len(rows) else np.zeros(2)

        def in_loop(kind: str) -> float:
            return max((float(np.diff(each.count_at(ends))[0]) for each in self.process.events.of(kind)), default=0)

        return max(in_loop("forward") + in_loop("no-grad"), *map(in_loop, ("step", "marked", "replay", "batch")), 1)

    def per_pass(self, count: float) -> float:
        """For something that was counted only while transfers were."""
        counted, loop = (float(self.seconds[rows].sum()) for rows in (self.counting_transfers, self.in_loop))
        return count / max(self.passes * counted / max(loop, 1e-9), 1)

    @cached_property
    def long_enough(self) -> bool:
        """Evaluation counts too. A loop that holds the GIL has few samples, so a longer one needs fewer of them."""
        seconds, count = self.seconds[self.in_loop].sum(), self.in_loop.sum()
        few_passes = self.phases.steps is not None and self.phases.steps.total > 2 and self.passes < _FEWEST_PASSES
        enough = seconds >= _SHORTEST_SECONDS and count >= _FEWEST_SAMPLES / min(seconds, 3)
        return bool(enough and self.steady.any() and not few_passes)

    @cached_property
    def awaiting_new_workers(self) -> np.ndarray:
        """Whether a sample fell between the start of an epoch and its first batch, from workers started for it."""
        loaders, waiting = self.process.facts.by_id(Loader), np.zeros(len(self.time), bool)
        batches = {events.series.owner: events.times for events in self.process.events.of("batch")}
        for epochs in self.process.events.of("epoch"):
            loader, times = loaders.get(epochs.series.owner), batches.get(epochs.series.owner)
            if loader and loader.workers and not loader.persistent and times is not None:
                following = np.searchsorted(times, epochs.times)
                inside = (following > 0) & (following < len(times))
                # From the last batch of the epoch before, since the old workers take time to end.
                gaps = np.unique(following[inside])
                waiting |= self.overlap(times[gaps - 1], times[gaps]) > self.seconds / 2
        return waiting

    def calling_frame(self, stack: int) -> Frame | None:
        """The loop's line, and not the dataset's."""
        return self._fetching_lines.get(stack) or calling_frame(self.process.stacks.frames(stack))

    def by_stack(self, weights: np.ndarray) -> dict[int, float]:
        totals = np.bincount(self.stack + 1, weights)
        return {int(node) - 1: float(totals[node]) for node in np.flatnonzero(totals > 0)}

    def rank_by(self, weights: np.ndarray, key: Callable[[int], K | None]) -> list[tuple[K, float]]:
        """Adds up the weights by the `key` of each stack, heaviest first."""
        totals: dict[K, float] = defaultdict(float)
        for stack, seconds in self.by_stack(weights).items():
            if (name := key(stack)) is not None:
                totals[name] += seconds
        return sorted(totals.items(), key=lambda pair: -pair[1])

    def hot_lines(
        self, weights: np.ndarray, pick: Callable[[int], Frame | None] | None = None
    ) -> list[tuple[Frame, float]]:
        """The user's lines, heaviest first. Where a line has several expressions, the heaviest represents it."""
        lines: dict[tuple[str, int], tuple[Frame, float]] = {}
        for frame, seconds in self.rank_by(weights, pick or self.process.stacks.user_frame):
            first, total = lines.get(frame.place, (frame, 0.0))
            lines[frame.place] = first, total + seconds
        return sorted(lines.values(), key=lambda pair: -pair[1])

    def hot_modules(self, weights: np.ndarray) -> list[tuple[int, float]]:
        totals = np.bincount(self.table["module"] + 1, weights)[1:]
        return [(int(module), float(totals[module])) for module in np.argsort(-totals) if totals[module] > 0]

    def occasions(self, weights: np.ndarray) -> np.ndarray:
        """The weights summed for each separate occasion: what happens once is set-up, not a pattern."""
        rows, steps = np.flatnonzero(weights > 0), self.phases.steps
        if steps is None:
            begins = np.diff(rows, prepend=-2) > 1
        else:
            # In evaluation, each call of the model begins a new occasion.
            progress, evaluating = steps.count_at(self.time[rows]).astype(int), self.evaluating[rows]
            calls = sum(each.count_at(self.time[rows]).astype(int) for each in self.process.events.of("no-grad"))
            begins = (np.diff(progress, prepend=-1) > 0) | (
                evaluating & (np.diff(calls + 0 * progress, prepend=-1) > 0)
            )
        return np.add.reduceat(weights[rows], np.flatnonzero(begins)) if len(rows) else weights[rows]


def _may_follow_a_long_call(stack: tuple[Frame, ...], activity: Activity) -> bool:
    """A long C call delays the next sample, which then finds the host launching a kernel or entering a function.

    Neither holds the GIL for long, so the time belongs to the call before. A sample that lands deeper in a library was
    not delayed by the user's code, but by that library or by a machine with no free core.
    """
    is_quick = activity in LAUNCHING or (stack[-1].entering and activity == Activity.OTHER_PYTHON)
    return is_quick and any(frame.user for frame in stack[-2:])
