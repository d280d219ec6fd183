"""The answer in a sentence."""

from __future__ import annotations

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.model import Diagnosis, Gpu
from gpuwatch.analysis.words import at

_KEPT_BUSY = 0.85


def headline(diagnosis: Diagnosis, devices: dict[Board, Gpu]) -> str:
    first = next(iter(diagnosis.findings), None)
    if first and first.explains_crash:
        return f"The script crashed. {first.title}"
    if first and first.severity != "info":
        idle = [board for board, gpu in devices.items() if gpu.state == "idle" and gpu.finding == first.id]
        named = not idle or titles(idle) in first.title
        return first.title if named else f"{titles(idle)} got no work. {first.title}"
    if crash := diagnosis.crash:
        return f"The script crashed ({crash.kind}{at(crash.location)}), and no rule explains why."
    idle = [board for board, gpu in devices.items() if gpu.state == "idle" and (gpu.busy_share or 0) < 1 - _KEPT_BUSY]
    if first and not devices and diagnosis.host_time:
        activity, share = next(iter(diagnosis.host_time.activities.items()))
        return f"{first.title} The host spent {words.percent(share)} of its time in {activity}."
    if first and (not devices or any(devices[board].finding == first.id for board in idle)):
        return first.title
    if unexplained := [board for board in idle if not devices[board].finding and not diagnosis.ignored]:
        return f"{titles(unexplained)} got no work, and no rule explains why."
    return _without_fault(devices, some_ignored=bool(diagnosis.ignored))


def _without_fault(devices: dict[Board, Gpu], some_ignored: bool) -> str:
    working = [board for board, gpu in devices.items() if gpu.state == "working"]
    shares = [share for board in working if (share := devices[board].busy_share) is not None]
    no_fault = "No other fault found" if some_ignored else "No fault found"
    if not working:
        return "No GPU was used, and nothing else was found." if some_ignored else "No GPU was used."
    if not shares:
        return f"{no_fault} in where the work ran: {titles(working)} got work."
    verb = words.agreeing(len(working), "was", "were")
    busy = f"{titles(working)} {verb} busy {words.percent(float(np.mean(shares)))} of the time"
    if min(shares) >= _KEPT_BUSY:
        return f"{no_fault}: {busy}."
    return f"{busy}, and no {'other' if some_ignored else 'single'} cause of the rest stands out."
