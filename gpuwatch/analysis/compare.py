"""Compares two runs: what was fixed, and what that gained."""

import math
from collections import Counter

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import BusyChange, Comparison, Diagnosis, Finding, Group, Pace
from gpuwatch.analysis.rules.registry import Order, all_rules
from gpuwatch.analysis.timing.pace import speedup_without

_SAME_MODEL = 1 / 3  # of the layers in common


def compare(before: Diagnosis, after: Diagnosis) -> Comparison:
    old, new = _faults(before), _faults(after)
    # A finding that the second run had no way to show is not fixed.
    gone = {id: _why_not_shown(finding, before, after) for id, finding in old.items() if id not in new}
    fixed = [old[id] for id, why in gone.items() if not why]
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
        unchecked=[old[id] for id, why in gone.items() if why],
        not_comparable=reasons + [f"The second run could not show `{id}`: {why}." for id, why in gone.items() if why],
    )
    comparison.headline = _headline(comparison)
    return comparison


def _faults(diagnosis: Diagnosis) -> dict[str, Finding]:
    return {finding.id: finding for finding in reversed(diagnosis.findings) if finding.severity != "info"}


def _why_not_shown(finding: Finding, before: Diagnosis, after: Diagnosis) -> str | None:
    """None if the second run would have shown the finding, had its cause still been there."""
    rule = all_rules()[finding.id]
    ends_the_run = finding.explains_crash or rule.order == Order.STOPS_THE_RUN
    if after.unjudged:
        return "it could not be judged"
    if _different_models(before, after):
        return "it trained another model"
    if after.crash and not ends_the_run:
        return "it crashed"
    if ends_the_run and after.outcome != "finished" and after.steps <= before.steps:
        return "it ended before it came as far as the first"
    if before.layers and not after.layers:
        return "it ran no model"
    if finding.roles:
        return None if after.pace and after.ranks else "it did not time several ranks"
    if finding.share is not None:
        timed = any(gpu.busy_share is not None and gpu.state == "working" for gpu in after.devices)
        return None if timed else "it did not time a GPU"
    return None if any(gpu.state != "hidden" for gpu in after.devices) or not before.devices else "it had no GPU"


def _different_models(before: Diagnosis, after: Diagnosis) -> bool:
    """A fix may change a few layers, or the precision of all of them. FSDP may also flatten their parameters."""
    old = Counter(before.layers)
    if not before.layers or not after.layers or any("FullySharded" in kind for kind, _ in before.layers + after.layers):
        return False
    scaled = (Counter((kind, round(size * factor)) for kind, size in after.layers) for factor in (1, 2, 0.5))
    return all((old & new).total() < _SAME_MODEL * (old | new).total() for new in scaled)


def _not_comparable(before: Diagnosis, after: Diagnosis) -> list[str]:
    reasons = []
    if before.virtual or after.virtual:
        reasons.append("A dry run on virtual GPUs says nothing about speed.")
    elif names := _differing([{gpu.name for gpu in run.devices if gpu.state != "hidden"} for run in (before, after)]):
        reasons.append(f"The runs had different hardware: {names}.")
    if _different_models(before, after):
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
    """Compares samples per second where both are known, since a fix may change the batch or the number of ranks."""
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


def _how_the_runs_ended(comparison: Comparison) -> str:
    before, after = comparison.before, comparison.after
    if after.crash:
        return f"The second run {words.how_it_ended(after.crash)}{words.at(after.crash.location)}."
    if after.unjudged:
        return f"The second run cannot be judged. {after.unjudged[0]}"
    if _different_models(before, after):
        return "The runs trained different models."
    if before.crash and after.outcome == "finished":
        return "The first run crashed, and the second finished."
    return "The first run cannot be judged." if before.unjudged else ""


def _headline(comparison: Comparison) -> str:
    changes = {"fixed": comparison.fixed, "still there": comparison.remaining, "new": comparison.new}
    changes["not checked"] = comparison.unchecked
    parts = [
        f"{words.listing(f'`{each.id}`' for each in findings)} {words.agreeing(len(findings), 'is', 'are')} {state}"
        for state, findings in changes.items()
        if findings
    ]
    text = " ".join(filter(None, (_how_the_runs_ended(comparison), "; ".join(parts)))).removesuffix(".")
    text = text or "No finding changed"
    speedup, interval = comparison.speedup, comparison.speedup_range
    if speedup is None:
        return f"{text}. The runs' speeds are not comparable."
    if interval and interval[0] <= 1 <= interval[1]:
        return f"{text}. Throughput is the same, within the noise."
    return f"{text}. Throughput is {speedup:.2f} times what it was."
