"""Sets two runs side by side: what was fixed, and what that gained."""

from __future__ import annotations

import math

from gpuwatch.analysis import words
from gpuwatch.analysis.model import BusyChange, Comparison, Diagnosis, Finding, Group, Pace
from gpuwatch.analysis.pace import speedup_without


def compare(before: Diagnosis, after: Diagnosis) -> Comparison:
    old, new = _faults(before), _faults(after)
    # A finding that the second run had no way to show is not fixed.
    could_show = {each.id for each in old.values() if _could_show(each, before, after)}
    fixed = [finding for id, finding in old.items() if id not in new and id in could_show]
    unjudged = [id for id in old if id not in new and id not in could_show]
    reasons = _not_comparable(before, after)
    speedup = interval = None
    if before.pace and after.pace and not reasons:
        speedup, interval = _speedup(before.pace, after.pace, any(finding.in_evaluation for finding in fixed))
    saved = sum(1 - 1 / finding.speedup for finding in fixed if finding.speedup)
    comparison = Comparison(
        before=before,
        after=after,
        headline="",
        fixed=fixed,
        remaining=[finding for id, finding in new.items() if id in old],
        new=[finding for id, finding in new.items() if id not in old],
        busy=_busy_changes(before, after),
        speedup=speedup,
        speedup_range=interval,
        predicted_speedup=speedup_without(saved) if saved else None,
        not_comparable=reasons + [f"The second run could not have shown `{id}`." for id in unjudged],
    )
    comparison.headline = _headline(comparison)
    return comparison


def _faults(diagnosis: Diagnosis) -> dict[str, Finding]:
    return {finding.id: finding for finding in reversed(diagnosis.findings) if finding.severity != "info"}


def _could_show(finding: Finding, before: Diagnosis, after: Diagnosis) -> bool:
    if after.crash and not finding.explains_crash:
        return False
    if finding.id == "straggler":
        return after.pace is not None and bool(after.ranks)
    if finding.share is not None:
        return any(gpu.busy_share is not None for gpu in after.devices)
    return any(gpu.state != "hidden" for gpu in after.devices) or not before.devices


def _not_comparable(before: Diagnosis, after: Diagnosis) -> list[str]:
    reasons = []
    if before.virtual or after.virtual:
        reasons.append("A dry run on virtual GPUs says nothing about speed.")
    elif cards := _differing([{gpu.name for gpu in run.devices if gpu.state != "hidden"} for run in (before, after)]):
        reasons.append(f"The runs had different hardware: {cards}.")
    trained = [{row.kind for row in run.module_map.rows if row.cells and not row.wrapper} for run in (before, after)]
    if (
        all(trained)
        and len(trained[0] & trained[1]) < len(trained[0] | trained[1]) / 3
        and "OptimizedModule" not in trained[0] | trained[1]
    ):
        reasons.append("The runs trained different models.")
    for name, run in (("first", before), ("second", after)):
        if run.pace is None and not run.virtual:
            why = "crashed too early" if run.crash else "was too short"
            reasons.append(f"The {name} run {why} to measure its throughput.")
    if before.pace and after.pace and before.pace.unit != after.pace.unit:
        reasons.append(f"One run counts in {before.pace.unit}s and the other in {after.pace.unit}s.")
    return reasons


def _differing(names: list[set[str]]) -> str:
    return "" if names[0] == names[1] else ", then ".join(words.listing(sorted(each)) or "no GPU" for each in names)


def _speedup(before: Pace, after: Pace, with_evaluation: bool) -> tuple[float, tuple[float, float] | None]:
    """In rows a second where both are known, since a fix may change the batch or the number of ranks."""
    rows = after.rows_per_step / before.rows_per_step if before.rows_per_step and after.rows_per_step else 1
    old, new = (p.step_seconds + (p.evaluation_seconds / p.steps if with_evaluation else 0) for p in (before, after))
    speedup = rows * old / new
    if before.step_seconds_error is None or after.step_seconds_error is None:
        return speedup, None
    noise = math.hypot(before.step_seconds_error / before.step_seconds, after.step_seconds_error / after.step_seconds)
    return speedup, (speedup / (1 + noise), speedup * (1 + noise))


def _busy_changes(before: Diagnosis, after: Diagnosis) -> list[BusyChange]:
    def shares(run: Diagnosis) -> list[float | None]:
        return [gpu.busy_share for gpu in run.devices if gpu.state != "hidden"]

    def mean(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known else None

    old, new = shares(before), shares(after)
    wider = before if len(old) >= len(new) else after
    order = {gpu.id: n for n, gpu in enumerate(gpu for gpu in wider.devices if gpu.state != "hidden")}

    def change(group: Group) -> BusyChange:
        places = [order[member] for member in group.members]
        return BusyChange(group.title, *(mean([each[n] for n in places if n < len(each)]) for each in (old, new)))

    return [change(group) for group in wider.groups if group.typical.state != "hidden"]


def _headline(comparison: Comparison) -> str:
    changes = {"fixed": comparison.fixed, "still there": comparison.remaining, "new": comparison.new}
    parts = [
        f"{words.listing(f'`{each.id}`' for each in findings)} {words.agreeing(len(findings), 'is', 'are')} {state}"
        for state, findings in changes.items()
        if findings
    ]
    text = "; ".join(parts) or "No finding changed"
    speedup, interval = comparison.speedup, comparison.speedup_range
    if speedup is None:
        return f"{text}. The runs' speeds are not comparable."
    if interval and interval[0] <= 1 <= interval[1]:
        return f"{text}. Throughput is the same, within the noise."
    return f"{text}. Throughput is {speedup:.2f} times what it was."
