"""Decides whether a cause in the ledger costs enough time, with enough certainty, to be a finding."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.diagnosis import Finding, Location
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.rules import thresholds
from gpuwatch.analysis.rules.helpers import ids, quote_line
from gpuwatch.analysis.timing.ledger import Ledger
from gpuwatch.analysis.timing.pace import speedup_without
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import Frame

_WORTH_LISTING, _WORTH_ESTIMATING = 0.15, 1.05


@dataclass
class Scope:
    """The part of a run in which a cost is notable."""

    rows: np.ndarray
    share: float  # of that part
    phrase: str
    gain_share: float  # of the time that a fix would shorten
    in_evaluation: bool = False


@dataclass
class Stall:
    cause: str
    ledger: Ledger  # of the GPU that it costs the most
    scope: Scope
    gpus: list[Gpu]

    @property
    def samples(self) -> Samples:
        return self.ledger.samples

    @property
    def process(self) -> Process:
        return self.samples.process

    @cached_property
    def weights(self) -> np.ndarray:
        return self.ledger.seconds_in(self.cause) * self.scope.rows

    @property
    def seconds(self) -> float:
        return float(self.samples.seconds[self.scope.rows].sum())

    @property
    def steps(self) -> float:
        steps, times = self.samples.phases.steps, self.samples.time[self.scope.rows]
        if steps is None or not self.samples.steady[self.scope.rows].any():
            return 0
        return float(np.diff(steps.count_at(times[[0, -1]]))[0])

    @property
    def speedup(self) -> float:
        return speedup_without(self.scope.gain_share)

    def share_in(self, rows: np.ndarray) -> float:
        return float(self.weights[rows].sum() / self.weights.sum())

    @cached_property
    def _lines(self) -> list[tuple[Frame, float]]:
        return self.samples.hot_lines(self.weights, self.samples.calling_frame)

    @cached_property
    def frame(self) -> Frame | None:
        """The user's hottest line. If the time is spread over many lines, the innermost call that has most of it."""
        half, totals = self.weights.sum() / 2, dict[tuple[str, int], tuple[float, int, Frame]]()
        if not self._lines or self._lines[0][1] > half:
            return self._lines[0][0] if self._lines else None
        for stack, seconds in self.samples.by_stack(self.weights).items():
            frames, last = self.process.stacks.user_frames(stack), self.samples.calling_frame(stack)
            callers = {frame.place: frame for frame in frames[: frames.index(last) + 1 if last else 0]}
            for depth, (place, frame) in enumerate(callers.items()):
                if place not in self.samples.loops.working_lines:
                    totals[place] = totals.get(place, (0.0,))[0] + seconds, depth, frame
        calls = [(depth, frame) for seconds, depth, frame in totals.values() if seconds > half]
        return max(calls, key=lambda pair: pair[0])[1] if calls else self._lines[0][0]

    @property
    def location(self) -> Location | None:
        return self.process.code.location_of(self.frame)

    def other_thread(self) -> tuple[Frame | None, str] | None:
        """The line of the thread that the training thread mostly waited for, and a sentence about it."""
        threads = self.samples.threads
        if self.share_in(rows := threads.awaited | threads.holds_gil) <= 0.5:
            return None
        line, stack = threads.busiest(self.weights * rows)
        if not stack:
            return None
        target = next(
            (f for f in stack if f.user or not module_of(f).startswith(("threading", "concurrent"))), stack[-1]
        )
        cores = words.percent(float(np.average(threads.cores[rows].astype(float), weights=self.weights[rows])))
        place = f"at {quote_line(self.process, line)}" if line else f"in `{module_of(stack[-1])}`"
        return line, f"The thread that runs `{target.function}` used {cores} of a core in that time, mostly {place}."

    def other_lines(self) -> list[str]:
        """A sentence for each other line that matters."""
        shares = ((frame, seconds / self.weights.sum()) for frame, seconds in self._lines[:4])
        return [
            f"{words.percent(share)} of that was at {quote_line(self.process, frame)}."
            for frame, share in shares
            if share >= _WORTH_LISTING and not (self.frame and frame.place == self.frame.place)
        ]

    def finding(
        self,
        doing: str,
        evidence: list[str],
        fix: str,
        location: Location | None = None,
        at_the_line: bool = True,
        most_speedup: float = math.inf,
        numbers: dict[str, float] | None = None,
        **details: Any,
    ) -> Finding:
        """`doing` ends the title, as in "waiting for data". The location is by default the hottest line."""
        location, speedup = location or self.location, min(self.speedup, most_speedup)
        times = self.samples.time[self.weights > 0]
        return Finding(
            severity="critical" if self.scope.gain_share >= thresholds.CRITICAL_IDLE_SHARE else "warning",
            devices=ids(self.gpus),
            title=self._title(f"at {location} {doing}" if at_the_line and location else doing),
            evidence=[self._cost(), *evidence],
            fix=fix,
            location=location,
            share=self.scope.gain_share,
            speedup=round(speedup, 2) if speedup >= _WORTH_ESTIMATING else None,
            in_evaluation=self.scope.in_evaluation,
            span=(float(times[0]), float(times[-1])),
            measurements={
                "idle_seconds": self.scope.share * self.seconds,
                "seconds": self.seconds,
                "steps": self.steps,
                **(numbers or {}),
            },
            **details,
        )

    def _title(self, doing: str) -> str:
        idle = float(self.ledger.all_idle[self.scope.rows].sum()) / self.seconds
        part = self.scope.share / idle
        how_much = "nearly all" if part >= 0.9 else "most" if part > 0.5 else words.percent(part)
        who = f"{titles(self.gpus)} {words.agreeing(len(self.gpus), 'was idle', 'were idle up to')}"
        return f"{who} {words.percent(idle)} of {self.scope.phrase}, {how_much} of it {doing}."

    def _cost(self) -> str:
        lost = self.scope.share * self.seconds
        amount = f"{words.duration(lost)} in all"
        if self.steps and not self.scope.in_evaluation:
            amount += f", {words.duration(lost / self.steps)} of each {words.duration(self.seconds / self.steps)} step"
        share = f"{words.percent(self.scope.share)} of {self.scope.phrase}"
        evaluating = self.share_in(self.samples.evaluating) * self.samples.steady[self.scope.rows].any()
        part = f" Of that, {words.percent(evaluating)} was in evaluation." if evaluating >= _WORTH_LISTING else ""
        return f"This cost {self.ledger.gpu.title} {share}: {amount}.{part}"


def find_stall(run: MeasuredRun, cause: str, occasions: int = 2, least: float = thresholds.IDLE_SHARE) -> Stall | None:
    ledgers = [ledger for ledger in run.ledgers.values() if cause in ledger.present_causes]
    scopes = {
        each: scope for each in ledgers if (scope := find_scope(each.samples, each.seconds_in(cause), occasions, least))
    }
    if not scopes:
        return None
    worst = max(scopes, key=lambda ledger: scopes[ledger].gain_share)
    return Stall(cause, worst, scopes[worst], [ledger.gpu for ledger in scopes])


def find_scope(
    samples: Samples, lost: np.ndarray, occasions: int, least: float = thresholds.IDLE_SHARE
) -> Scope | None:
    """Tries the later part of the loop (for a fault that begins late), then all of it, then its steps or evaluation."""
    seconds, loop, steady, evaluation = samples.seconds, samples.in_loop, samples.steady, samples.evaluating

    def share(rows: np.ndarray) -> float:
        return float(lost[rows].sum(dtype=np.float64) / max(seconds[rows].sum(dtype=np.float64), 1e-9))

    def is_notable(rows: np.ndarray, least: float, times: int) -> bool:
        part, count = share(rows), int(rows.sum())
        if part < least or count < thresholds.FEWEST_SAMPLES / np.clip(seconds[rows].sum(), 1, 3):
            return False
        # The share is estimated from samples, so it must be clearly larger than the sampling error.
        sure = part - 2 * math.sqrt(max(part * (1 - part), 0) / count) >= least / 2
        each = samples.occasions(lost * rows)
        return sure and len(each) >= times and (times == 1 or each.max() <= thresholds.LARGEST_OCCASION * each.sum())

    if not lost.any():
        return None
    excess = np.cumsum(((lost - least * seconds) * loop)[::-1], dtype=np.float64)[::-1]
    onset = int(excess.argmax())
    late = loop & (np.arange(len(loop)) >= onset)
    evaluation_share = float(seconds[evaluation].sum() / max(seconds[loop].sum(), 1e-9))
    with_evaluation = evaluation_share >= thresholds.IDLE_SHARE_OF_THE_WHOLE
    begins_late = (
        excess[onset] > 0
        and min(seconds[late].sum(), seconds[loop & ~late].sum()) >= thresholds.SHORTEST_PART_SECONDS
        and share(loop & ~late) < thresholds.IDLE_SHARE / 2
        and lost[evaluation].sum() < lost[late].sum() / 2
        and is_notable(late, thresholds.IDLE_SHARE_OF_A_PART, occasions + 3)
    )
    if begins_late:
        return Scope(late, share(late), f"the time from {words.duration(samples.time[onset])} on", share(late))
    if is_notable(loop, least, occasions) and not _is_only_warm_up(samples, lost):
        return Scope(loop, share(loop), "the time", share(loop), with_evaluation)
    if is_notable(steady, least, occasions) and not _is_only_warm_up(samples, lost * steady):
        return Scope(steady, share(steady), "the time outside evaluation", share(steady))
    overall = share(evaluation) * evaluation_share
    if overall >= thresholds.IDLE_SHARE_OF_THE_WHOLE and is_notable(
        evaluation, thresholds.IDLE_SHARE_OF_A_PART, occasions
    ):
        return Scope(evaluation, share(evaluation), f"the {causes.EVALUATION} time", overall, in_evaluation=True)
    return None


def _is_only_warm_up(samples: Samples, lost: np.ndarray) -> bool:
    """Autotuning and caches can take a few steps beyond start-up, which is a large part of a short run."""
    elapsed, lost = np.cumsum(samples.seconds[samples.in_loop], dtype=np.float64), lost[samples.in_loop]
    warming_up = elapsed <= min(thresholds.WARM_UP_SHARE * elapsed[-1], thresholds.WARM_UP_SECONDS)
    return bool(lost[~warming_up].sum() < lost.sum() / 5)
