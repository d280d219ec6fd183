"""Decides whether a cause in the ledger costs enough, and surely enough, to be a finding."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuwatch.analysis import model, words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.ledger import Account
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.pace import speedup_without
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import ids, quote_line
from gpuwatch.analysis.samples import Samples
from gpuwatch.recording.facts import Frame

NOTABLE, SEVERE = 0.1, 0.5
_IN_PART_OF_RUN, _OF_WHOLE_RUN = 0.25, 0.05
_SHORTEST_PART, _FEWEST_PROBES = 2.0, 30
_ONE_OCCASION, _WORTH_LISTING = 0.7, 0.15
_WORTH_ESTIMATING = 1.05
_WARM_UP_SHARE, _WARM_UP_SECONDS = 0.25, 10.0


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
    account: Account  # of the GPU that it costs the most
    scope: Scope
    boards: list[Board]

    @property
    def samples(self) -> Samples:
        return self.account.samples

    @property
    def program(self) -> Program:
        return self.samples.program

    @cached_property
    def weights(self) -> np.ndarray:
        return self.account.seconds_in(self.cause) * self.scope.rows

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

    @property
    def frame(self) -> Frame | None:
        """The user's hottest line."""
        return self._lines[0][0] if self._lines else None

    @property
    def location(self) -> Location | None:
        return self.program.location_of(self.frame)

    def other_lines(self) -> list[str]:
        """A sentence for each other line that matters."""
        shares = ((frame, seconds / self.weights.sum()) for frame, seconds in self._lines[1:4])
        return [
            f"{words.percent(share)} of that was at {quote_line(self.program, frame)}."
            for frame, share in shares
            if share >= _WORTH_LISTING
        ]

    def finding(
        self,
        doing: str,
        evidence: list[str],
        fix: str,
        location: Location | None = None,
        at_the_line: bool = True,
        most_speedup: float = math.inf,
        **details: Any,
    ) -> Finding:
        """`doing` ends the title, as in "waiting for data". The location is by default the hottest line."""
        location, speedup = location or self.location, min(self.speedup, most_speedup)
        times = self.samples.time[self.weights > 0]
        return Finding(
            id=self.cause,
            severity="critical" if self.scope.gain_share >= SEVERE else "warning",
            devices=ids(self.boards),
            title=self._title(f"at {location} {doing}" if at_the_line and location else doing),
            evidence=[self._cost(), *evidence],
            fix=fix,
            location=location,
            share=self.scope.gain_share,
            speedup=round(speedup, 2) if speedup >= _WORTH_ESTIMATING else None,
            in_evaluation=self.scope.in_evaluation,
            span=(float(times[0]), float(times[-1])),
            **details,
        )

    def _title(self, doing: str) -> str:
        idle = float(self.account.all_idle[self.scope.rows].sum()) / self.seconds
        part = self.scope.share / idle
        how_much = "nearly all" if part >= 0.9 else "most" if part > 0.5 else words.percent(part)
        who = f"{titles(self.boards)} {words.agreeing(len(self.boards), 'was idle', 'were idle up to')}"
        return f"{who} {words.percent(idle)} of {self.scope.phrase}, {how_much} of it {doing}."

    def _cost(self) -> str:
        lost = self.scope.share * self.seconds
        amount = f"{words.duration(lost)} in all"
        if self.steps:
            amount += f", {words.duration(lost / self.steps)} of each {words.duration(self.seconds / self.steps)} step"
        share = f"{words.percent(self.scope.share)} of {self.scope.phrase}"
        return f"This cost {self.account.board.title} {share}: {amount}."


def find_stall(evidence: Evidence, cause: str, occasions: int = 2) -> Stall | None:
    accounts = [account for account in evidence.accounts.values() if cause in account.causes]
    scopes = {
        each: scope for each in accounts if (scope := find_scope(each.samples, each.seconds_in(cause), occasions))
    }
    if not scopes:
        return None
    worst = max(scopes, key=lambda account: scopes[account].gain_share)
    return Stall(cause, worst, scopes[worst], [account.board for account in scopes])


def find_scope(samples: Samples, lost: np.ndarray, occasions: int) -> Scope | None:
    """All of steady training; else its later part, for a fault that sets in; else evaluation."""
    seconds, steady, evaluation = samples.seconds, samples.steady, samples.evaluating

    def share(rows: np.ndarray) -> float:
        return float(lost[rows].sum(dtype=np.float64) / max(seconds[rows].sum(dtype=np.float64), 1e-9))

    def is_notable(rows: np.ndarray, least: float, times: int) -> bool:
        part, probes = share(rows), int(rows.sum())
        if part < least or probes < _FEWEST_PROBES:
            return False
        # Probes are a sample, so the share must stand clear of its own noise.
        sure = part - 2 * math.sqrt(max(part * (1 - part), 0) / probes) >= least / 2
        each = samples.occasions(lost * rows)
        return sure and len(each) >= times and (times == 1 or each.max() <= _ONE_OCCASION * each.sum())

    if not lost.any():
        return None
    excess = np.cumsum(((lost - NOTABLE * seconds) * steady)[::-1], dtype=np.float64)[::-1]
    onset = int(excess.argmax())
    late = steady & (np.arange(len(steady)) >= onset)
    sets_in = (
        excess[onset] > 0
        and min(seconds[late].sum(), seconds[steady & ~late].sum()) >= _SHORTEST_PART
        and share(steady & ~late) < NOTABLE / 2
        and is_notable(late, _IN_PART_OF_RUN, occasions + 3)
    )
    if sets_in:
        return Scope(late, share(late), f"the time from {words.duration(samples.time[onset])} on", share(late))
    if is_notable(steady, NOTABLE, occasions) and not _dies_down(samples, lost):
        return Scope(steady, share(steady), "the time", share(steady))
    overall = share(evaluation) * float(seconds[evaluation].sum() / seconds[samples.in_loop].sum())
    if overall >= _OF_WHOLE_RUN and is_notable(evaluation, _IN_PART_OF_RUN, occasions):
        return Scope(evaluation, share(evaluation), f"the {model.EVALUATION} time", overall, in_evaluation=True)
    return None


def _dies_down(samples: Samples, lost: np.ndarray) -> bool:
    """Autotuning and caches can take a few steps more than start-up has, which is much of a short run."""
    elapsed, lost = np.cumsum(samples.seconds[samples.steady], dtype=np.float64), lost[samples.steady]
    warming_up = elapsed <= min(_WARM_UP_SHARE * elapsed[-1], _WARM_UP_SECONDS)
    return bool(lost[~warming_up].sum() < lost.sum() / 5)
