"""The answer in a sentence."""

from __future__ import annotations

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.gaps import LONG_SILENCE, why_unrecorded
from gpuwatch.analysis.model import Diagnosis, Gpu
from gpuwatch.analysis.standing import last_activity, standing
from gpuwatch.analysis.words import at

_KEPT_BUSY = 0.85


def headline(evidence: Evidence, diagnosis: Diagnosis, devices: dict[Board, Gpu]) -> str:
    first, crash = next(iter(diagnosis.findings), None), diagnosis.crash
    if unrecorded := why_unrecorded(evidence.job):
        return f"{unrecorded} The script {words.how_it_ended(crash)}." if crash else unrecorded
    if first and first.explains_crash:
        return first.title if first.id == "killed" else f"The script crashed. {first.title}"
    if first and first.severity != "info":
        idle = [board for board, gpu in devices.items() if gpu.state == "idle" and gpu.finding == first.id]
        named = not idle or titles(idle) in first.title
        return first.title if named else f"{titles(idle)} got no work. {first.title}"
    if crash:
        unexplained = "" if diagnosis.ignored else ", and no rule explains why"
        return f"The script {words.how_it_ended(crash)}{at(crash.location)}{unexplained}."
    if diagnosis.unjudged:
        return f"gpuwatch cannot say if this run is healthy. {diagnosis.unjudged[0]}"
    idle = [board for board, gpu in devices.items() if gpu.state == "idle" and (gpu.busy_share or 0) < 1 - _KEPT_BUSY]
    if first and not devices and diagnosis.host_time:
        activity, share = next(iter(diagnosis.host_time.activities.items()))
        return f"{first.title} The host spent {words.percent(share)} of its time in {activity}."
    if first and (not devices or any(devices[board].finding == first.id for board in idle)):
        return first.title
    if left_out := [board for board in idle if not devices[board].finding and not diagnosis.ignored]:
        return f"{titles(left_out)} got no work, and no rule explains why."
    return _mostly_after_the_loop(evidence) or _without_fault(diagnosis, devices)


def _mostly_after_the_loop(evidence: Evidence) -> str | None:
    """A busy share of the steps says little about a run that spent most of its time after them."""
    if evidence.lead is None or not evidence.hardware.used(evidence.lead):
        return None
    samples = evidence.samples[evidence.lead]
    since = last_activity(samples)
    after, loop = evidence.lead.end - since, float(samples.seconds[samples.in_loop].sum())
    if after < max(LONG_SILENCE, loop) or not samples.phases.steps:
        return None
    location = evidence.lead.locate(standing(samples, since).stack)
    return (
        f"The script trained for {words.duration(loop)}, and then ran for {words.duration(after)} "
        f"with no step{at(location, ', mostly at ')}."
    )


def _without_fault(diagnosis: Diagnosis, devices: dict[Board, Gpu]) -> str:
    some_ignored, judged = bool(diagnosis.ignored), diagnosis.seconds - diagnosis.judged_from
    working = [board for board, gpu in devices.items() if gpu.state == "working"]
    shares = [share for board in working if (share := devices[board].busy_share) is not None]
    no_fault = "No other fault found" if some_ignored else "No fault found"
    if not working:
        return "No GPU was used, and nothing else was found." if some_ignored else "No GPU was used."
    if not shares:
        return f"{no_fault} in where the work ran: {titles(working)} got work."
    verb = words.agreeing(len(working), "was", "were")
    busy = f"{titles(working)} {verb} busy {words.percent(float(np.mean(shares)))} of the time"
    busy += f" in the last {words.duration(judged)}" if diagnosis.judged_from else ""
    if min(shares) >= _KEPT_BUSY:
        return f"{no_fault}: {busy}."
    return f"{busy}, and no {'other' if some_ignored else 'single'} cause of the rest stands out."
