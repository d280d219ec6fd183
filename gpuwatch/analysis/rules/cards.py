"""What NVML alone can show about a card."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.pace import speedup_without
from gpuwatch.analysis.phases import Phase
from gpuwatch.analysis.rules.common import crashed_with, heaviest, ids
from gpuwatch.recording.format import UNKNOWN_REASONS

_SLOWDOWNS = {
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "a power brake",
    0x8: "hardware slowdown",
}
_FEWEST_READINGS, _LOADED_PERCENT = 3, 50
_NOTABLE_LOSS, _FAR_BELOW_TOP_CLOCK = 0.05, 0.65
_HIGH_PERCENT, _LOW_SM_PERCENT = 85, 25


def _steady_readings(evidence: Evidence, board: Board) -> dict[str, np.ndarray]:
    samples = evidence.samples[board.workers[0]] if board.workers else None
    if not samples or not samples.long_enough or not board.readings:
        return {}
    steady = samples.phases.at(board.readings["time"]) == Phase.STEADY
    return {name: values[steady].astype(np.float64) for name, values in board.readings.items()}


def _under_load(readings: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Which readings were taken under load, and which of those the driver had slowed down."""
    reasons = readings["reasons"].astype(int)
    loaded = (readings["percent"] >= _LOADED_PERCENT) & (reasons != UNKNOWN_REASONS) & np.isfinite(readings["clock"])
    return loaded, loaded & (reasons & sum(_SLOWDOWNS) > 0)


def _normal_clock(evidence: Evidence, board: Board) -> tuple[float, str] | None:
    """As measured under load: on this card, or else on one of its kind. A GeForce never reaches its top clock."""
    alike = [each for each in evidence.hardware.boards if each.name == board.name and each.readings]
    for each in sorted(alike, key=lambda each: each is not board):
        loaded, slowed = _under_load(each.readings)
        if (loaded & ~slowed).any():
            where = "at other times" if each is board else f"on {each.title}"
            return float(np.median(each.readings["clock"][loaded & ~slowed].astype(float))), where
    return None


def throttled(evidence: Evidence) -> Iterator[Finding]:
    losses: dict[Board, float | None] = {}
    facts = []
    for board in evidence.hardware.boards:
        if not (readings := _steady_readings(evidence, board)):
            continue
        loaded, slowed = _under_load(readings)
        if slowed.sum() < _FEWEST_READINGS:
            continue
        low, normal = float(readings["clock"][slowed].mean()), _normal_clock(evidence, board)
        if normal and (loss := float((1 - low / normal[0]) * slowed.mean())) >= _NOTABLE_LOSS:
            losses[board], against = loss, f"{normal[0]:,.0f} MHz {normal[1]}"
        elif not normal and board.max_clock and low < _FAR_BELOW_TOP_CLOCK * board.max_clock:
            losses[board], against = None, f"a top clock of {board.max_clock:,} MHz"
        else:
            continue
        reasons = readings["reasons"][slowed].astype(int)
        why = words.listing(name for bit, name in _SLOWDOWNS.items() if (reasons & bit).any())
        facts.append(
            f"{board.title} reported {why} in {words.percent(slowed.sum() / loaded.sum())} of its readings under "
            f"load, at {low:,.0f} MHz against {against}."
        )
    if losses:
        worst = max(filter(None, losses.values()), default=None)
        how_much = f", by {words.percent(worst)} of the clock rate" if worst else " for the whole run"
        yield Finding(
            id="throttled",
            severity="warning",
            devices=ids(losses),
            title=f"The driver slowed {titles(losses)} down under load{how_much}.",
            evidence=facts[:6],
            fix="Check the cooling and the power supply; `nvidia-smi -q -d TEMPERATURE,PERFORMANCE` shows the limits.",
            location=None,
            share=worst,
            speedup=worst and round(speedup_without(worst), 2),
        )


def underfilled(evidence: Evidence) -> Iterator[Finding]:
    low = {}
    for board in evidence.hardware.boards:
        readings = _steady_readings(evidence, board)
        known = np.isfinite(readings["sm_activity"] + readings["percent"]) if readings else np.zeros(0, bool)
        if known.sum() >= _FEWEST_READINGS:
            busy, active = (float(readings[name][known].mean()) for name in ("percent", "sm_activity"))
            if busy >= _HIGH_PERCENT and 0 < active < _LOW_SM_PERCENT:
                low[board] = busy, active
    if low:
        board, (busy, active) = min(low.items(), key=lambda pair: pair[1][1])
        program = board.workers[0]
        call = heaviest(program.calls)
        batch = f" The model's input has shape {words.shape(call.site.shape)}." if call and call.site.shape else ""
        yield Finding(
            id="underfilled",
            severity="warning",
            devices=ids(low),
            title=f"{board.title} reads {busy:.0f}% busy, but only {active:.0f}% of its multiprocessors are active.",
            evidence=[f"Utilization says only that some kernel ran. These are too small to fill the card.{batch}"],
            fix="Give each kernel more to do: a larger batch, or `torch.compile` to fuse small operations.",
            location=program.locate(call.site.stack) if call else None,
        )


def other_process(evidence: Evidence) -> Iterator[Finding]:
    shared = [board for board in evidence.hardware.boards if board.others and not board.hidden]
    if not shared:
        return
    contended = {board: board.others_work for board in shared if board.workers and board.others_work}
    measured = [work.share for work in contended.values() if work.when == "during"]
    crashed = crashed_with(evidence, "out of memory", "busy or unavailable") and any(
        board.context_of(program) for board in shared for program in board.seen_by
    )
    yield Finding(
        id="other-process",
        severity="critical" if crashed else "warning" if contended else "info",
        devices=ids(contended or shared),
        title=f"Another program {'is using' if contended else 'holds'} {titles(contended or shared)}.",
        evidence=[_who_holds(board) for board in shared[:6]],
        fix="Find it with `nvidia-smi`. "
        "Stop it if it is a leftover of yours, or choose free cards with `CUDA_VISIBLE_DEVICES`.",
        location=None,
        share=max(measured, default=None),
        explains_crash=crashed,
    )


def _who_holds(board: Board) -> str:
    pids = words.listing(str(tenant.pid) for tenant in board.others)
    memory = sum(tenant.memory or 0 for tenant in board.others)
    held = f"{words.size(memory)} of {board.title}" if memory else board.title
    when = {"during": "during this run", "before": "just before this run", "after": "just after this run"}
    work = board.others_work
    busy = f", and kept it {words.percent(work.share)} busy {when[work.when]}" if work else ""
    return f"PID {pids}, not of this run, held {held}{busy}."
