"""Tells when the training thread waited for another thread: for its result, or for the GIL that it held."""

from collections.abc import Callable

import numpy as np

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.timing.activities import GIL_HELD, Activity, classify
from gpuwatch.recording.facts import NONE, Frame
from gpuwatch.recording.format import ANOTHER_THREAD_SAVES, STACK_SAMPLES

BUSY_CORES, _STARVED_CORES, _OFTEN_LATE = 0.5, 0.4, 0.25
_WAITS_FOR_A_THREAD = ("threading", "queue", "concurrent.futures")
_WAITS_FOR_A_PROCESS = ("selectors", "multiprocessing", "subprocess", "socket", "ssl")


class OtherThreads:
    """Each array has a value for each stack sample."""

    def __init__(self, process: Process, seconds: np.ndarray) -> None:
        self._stacks, table, samples, count = (
            process.stacks,
            process.tables["threads"],
            process.tables[STACK_SAMPLES],
            len(seconds),
        )
        self.stack, self.cores, own_cores = np.full(count, NONE, np.int32), np.zeros(count, "f2"), np.ones(count, "f2")
        rows = np.searchsorted(samples["time"], table["time"] - 0.0005).clip(0, count - 1)
        for values, column in ((self.stack, "stack"), (self.cores, "cores"), (own_cores, "own_cores")) if count else ():
            values[rows] = table[column]
        seen, frames = self.stack != NONE, process.stacks.frames

        def where(stacks: np.ndarray, test: Callable[[tuple[Frame, ...]], bool]) -> np.ndarray:
            return np.isin(
                stacks, [each for each in np.unique(stacks[seen]).tolist() if frames(each) and test(frames(each))]
            )

        self.awaited = seen & where(samples["stack"], lambda stack: _is_in(stack, _WAITS_FOR_A_THREAD))
        sleeps = where(
            samples["stack"], lambda stack: _is_in(stack, _WAITS_FOR_A_PROCESS) or "sleep(" in stack[-1].code
        )
        starved = (self.cores >= BUSY_CORES) & (own_cores < _STARVED_CORES) & ~self.awaited & ~sleeps
        # A thread that computes without the GIL uses a core too. Only one that holds it also delays the samples.
        late = seconds[starved & (samples["late"] > GIL_HELD)].sum()
        self.holds_gil = starved & (late > _OFTEN_LATE * seconds[starved].sum())
        self.saves = (self.holds_gil | self.awaited) & where(self.stack, _is_saving)
        self.saves |= samples["flags"] & ANOTHER_THREAD_SAVES > 0

    def busiest(self, weights: np.ndarray) -> tuple[Frame | None, tuple[Frame, ...]]:
        """The user's line with the most weight in the other threads, and the heaviest stack on that line."""
        stacks, totals = self._stacks, np.bincount(self.stack + 1, weights)[1:]
        lines: dict[object, list[int]] = {}
        for stack in np.flatnonzero(totals > 0).tolist():
            lines.setdefault((line := stacks.user_frame(stack)) and line.place, []).append(stack)
        heaviest = max(
            max(lines.values(), key=lambda each: totals[each].sum(), default=[]), key=totals.__getitem__, default=NONE
        )
        return stacks.user_frame(heaviest), stacks.frames(heaviest)


def _is_in(stack: tuple[Frame, ...], modules: tuple[str, ...]) -> bool:
    return not stack[-1].user and module_of(stack[-1]).startswith(modules)


def _is_saving(stack: tuple[Frame, ...]) -> bool:
    return classify(stack)[0] == Activity.SAVING
