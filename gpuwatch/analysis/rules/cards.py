"""What NVML alone can show about a card."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import BUSY, Finding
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
_NOTABLE_LOSS, _NOTABLE_USE = 0.05, 0.1
_HIGH_PERCENT, _LOW_SM_PERCENT = 85, 25


def _steady_readings(evidence: Evidence, board: Board) -> dict[str, np.ndarray]:
    samples = evidence.samples[board.workers[0]] if board.workers else None
    if not samples or not samples.long_enough or not board.readings:
        return {}
    steady = samples.phases.at(board.readings["time"]) == Phase.STEADY
    return {name: values[steady].astype(np.float64) for name, values in board.readings.items()}


def throttled(evidence: Evidence) -> Iterator[Finding]:
    losses, facts = {}, []
    for board in evidence.hardware.boards:
        if not (readings := _steady_readings(evidence, board)):
            continue
        reasons, clock = readings["reasons"].astype(int), readings["clock"]
        loaded = (readings["percent"] >= _LOADED_PERCENT) & (reasons != UNKNOWN_REASONS) & np.isfinite(clock)
        slowed = loaded & (reasons & sum(_SLOWDOWNS) > 0)
        normal = float(np.median(clock[loaded & ~slowed])) if (loaded & ~slowed).any() else board.max_clock
        if slowed.sum() < _FEWEST_READINGS or not normal:
            continue
        low = float(clock[slowed].mean())
        if (loss := (1 - low / normal) * slowed.sum() / len(slowed)) >= _NOTABLE_LOSS:
            losses[board] = float(loss)
            why = words.listing(name for bit, name in _SLOWDOWNS.items() if (reasons[slowed] & bit).any())
            facts.append(
                f"{board.title} reported {why} in {words.percent(slowed.sum() / loaded.sum())} of its readings under "
                f"load, at {low:,.0f} MHz against {normal:,.0f} MHz otherwise."
            )
    if losses:
        loss = max(losses.values())
        yield Finding(
            id="throttled",
            severity="warning",
            devices=ids(losses),
            title=f"The driver slowed {titles(losses)} down under load, by {words.percent(loss)} of the clock rate.",
            evidence=facts[:6],
            fix="Check the cooling and the power supply; `nvidia-smi -q -d TEMPERATURE,PERFORMANCE` shows the limits.",
            location=None,
            share=loss,
            speedup=round(speedup_without(loss), 2),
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
    use = {board: _use_by_others(evidence, board) for board in shared}
    contended = [board for board in shared if board.workers and use[board] >= _NOTABLE_USE]
    crashed = crashed_with(evidence, "out of memory", "busy or unavailable") and any(
        board.context_of(program) for board in shared for program in board.seen_by
    )
    yield Finding(
        id="other-process",
        severity="critical" if crashed else "warning" if contended else "info",
        devices=ids(contended or shared),
        title=f"Another program {'is using' if contended else 'holds'} {titles(contended or shared)}.",
        evidence=[_who_holds(board, use[board] if board in contended else None) for board in shared[:6]],
        fix="Find it with `nvidia-smi`. "
        "Stop it if it is a leftover of yours, or choose free cards with `CUDA_VISIBLE_DEVICES`.",
        location=None,
        share=max(use[board] for board in contended) if contended else None,
        explains_crash=crashed,
    )


def _who_holds(board: Board, use: float | None) -> str:
    pids = words.listing(str(tenant.pid) for tenant in board.others)
    memory = sum(tenant.memory or 0 for tenant in board.others)
    held = f"{words.size(memory)} of {board.title}" if memory else board.title
    busy = f", and kept it {words.percent(use)} busy while this run had nothing queued" if use else ""
    return f"PID {pids}, not of this run, held {held}{busy}."


def _use_by_others(evidence: Evidence, board: Board) -> float:
    """How busy the card was at times when this run cannot have been the cause."""
    contexts = [program.at(context.time) for program in board.seen_by if (context := board.context_of(program))]
    covered, busy = board.busy_between(np.array([0, min(contexts, default=evidence.job.seconds)]))
    before = float(busy[0] / covered[0]) if covered[0] > 0.5 else 0.0
    account = evidence.accounts.get(board)
    if account is None:
        return before
    steady = account.samples.steady
    seconds, busy_seconds = (float(values[steady].sum()) for values in board.busy_between(account.samples.edges))
    # NVML overstates tiny operations, so only a wide gap to our own queue counts.
    beyond_ours = busy_seconds / seconds - account.shares[BUSY] if seconds else 0.0
    return max(before, beyond_ours if beyond_ours > 2 * _NOTABLE_USE else 0.0)
