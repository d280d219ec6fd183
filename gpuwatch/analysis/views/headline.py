"""The answer in a sentence."""

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.blind_spots import LONG_SILENCE
from gpuwatch.analysis.diagnosis import Diagnosis, GpuSummary
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.rules.registry import Order, all_rules
from gpuwatch.analysis.timing.last_position import last_activity, last_position
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.analysis.words import at

_KEPT_BUSY, _LONG_START_UP = 0.85, 30.0


def add_headline(run: MeasuredRun, diagnosis: Diagnosis, devices: dict[Gpu, GpuSummary]) -> None:
    crash, unrecorded = diagnosis.crash, run.job.why_unrecorded
    idle = [gpu for gpu, each in devices.items() if each.state == "idle" and (each.busy_share or 0) < 1 - _KEPT_BUSY]
    if unrecorded:
        text = f"{unrecorded} The script {words.how_it_ended(crash)}." if crash else unrecorded
        diagnosis.headline_quotes = "unjudged"
    elif text := _from_first_finding(diagnosis, devices, idle):
        diagnosis.headline_quotes = "finding"
    elif crash:
        unexplained = "" if diagnosis.ignored else ", and gpuwatch cannot tell why"
        text = f"The script {words.how_it_ended(crash)}{at(crash.location)}{unexplained}."
    elif diagnosis.unjudged:
        text = f"gpuwatch cannot say if this run is healthy. {diagnosis.unjudged[0]}"
        diagnosis.headline_quotes = "unjudged"
    elif left_out := [gpu for gpu in idle if not devices[gpu].finding and not diagnosis.ignored]:
        text = f"{titles(left_out)} got no work, and gpuwatch cannot tell why."
    else:
        text = _mostly_after_the_loop(run) or _mostly_before_the_loop(run) or _without_fault(run, diagnosis, devices)
    diagnosis.headline = text


def _from_first_finding(diagnosis: Diagnosis, devices: dict[Gpu, GpuSummary], idle: list[Gpu]) -> str:
    if (first := next(iter(diagnosis.findings), None)) is None:
        return ""
    if first.explains_crash:
        return (
            first.title if all_rules()[first.id].order == Order.IS_THE_CRASH else f"The script crashed. {first.title}"
        )
    if first.severity != "info":
        unused = [gpu for gpu, each in devices.items() if each.state == "idle" and each.finding == first.id]
        named = not unused or all_rules()[first.id].title_names_gpus
        return first.title if named else f"{titles(unused)} got no work. {first.title}"
    if diagnosis.crash or diagnosis.unjudged:
        return ""
    if not devices and diagnosis.host_time:
        activity, share = next(iter(diagnosis.host_time.activities.items()))
        return f"{first.title} The host spent {words.percent(share)} of its time in {activity}."
    return first.title if not devices or any(devices[gpu].finding == first.id for gpu in idle) else ""


def _mostly_after_the_loop(run: MeasuredRun) -> str | None:
    """A busy share of the steps says little about a run that spent most of its time after them."""
    if run.lead is None or not run.inventory.used(run.lead):
        return None
    samples = run.samples[run.lead]
    since = last_activity(samples)
    after, loop = run.lead.end - since, float(samples.seconds[samples.in_loop].sum())
    if after < max(LONG_SILENCE, loop) or not samples.phases.steps:
        return None
    location = run.lead.stacks.locate(last_position(samples, since).stack)
    return (
        f"The script trained for {words.duration(loop)}, and then ran for {words.duration(after)} "
        f"with no step{at(location, ', mostly at ')}."
    )


def _mostly_before_the_loop(run: MeasuredRun) -> str | None:
    if run.lead is None or run.job.virtual or run.job.since or not run.inventory.visible(run.lead):
        return None
    samples = run.samples[run.lead]
    weights, loop = samples.seconds * (samples.phase == Phase.START_UP), float(samples.seconds[samples.in_loop].sum())
    if weights.sum() < max(_LONG_START_UP, loop) or run.lead.info.notebook:
        return None
    before, place = (
        words.duration(samples.phases.seconds(Phase.START_UP)),
        _hottest_line(samples, weights, ", mostly at "),
    )
    if samples.phases.steps is None and not loop:
        return f"The script made no step in its {before}{place}."
    return f"The script took {before} to start{place}, and then trained for {words.duration(loop)}."


def _hottest_line(samples: Samples, weights: np.ndarray, preposition: str) -> str:
    """Nothing unless one line has most of the time."""
    lines = [frame for frame, seconds in samples.hot_lines(weights)[:1] if seconds > weights.sum() / 2]
    return at(samples.process.code.location_of(lines[0]), preposition) if lines else ""


def _without_fault(run: MeasuredRun, diagnosis: Diagnosis, devices: dict[Gpu, GpuSummary]) -> str:
    some_ignored, judged = bool(diagnosis.ignored), diagnosis.seconds - diagnosis.judged_from
    working = [gpu for gpu, each in devices.items() if each.state == "working"]
    shares = [share for gpu in working if (share := devices[gpu].loop_busy_share) is not None]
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
    idlest = min(run.ledgers.values(), key=lambda each: each.loop_busy_share, default=None)
    if (
        idlest
        and not some_ignored
        and (line := _hottest_line(idlest.samples, idlest.all_idle * idlest.samples.in_loop, " at "))
    ):
        return f"{busy}. Most of the rest was{line}, but gpuwatch has no proof of a cause."
    return f"{busy}, and no {'other' if some_ignored else 'single'} cause of the rest stands out."
