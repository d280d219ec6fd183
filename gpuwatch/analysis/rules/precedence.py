"""Keeps one finding for each root cause, and puts the most important first."""

from __future__ import annotations

from gpuwatch.analysis.model import Finding

# One root cause gives one finding: each of these is left out when any of its more specific causes was found.
GIVES_WAY_TO = {
    "not-parallelized": (
        "wrapper-bypassed",
        "wrapper-discarded",
        "wrapper-unused",
        "devices-take-turns",
        "device-excluded",
        "single-rank",
        "mask-too-late",
        "unregistered-tensor",
        "replica-uses-original",
        "split-mismatch",
        "batch-too-small",
    ),
    "batch-too-small": ("split-mismatch",),
    "model-on-cpu": ("cuda-unavailable",),
    "device-excluded": ("mask-too-late",),
    "device-order": ("mask-too-late",),
    "ranks-share-gpu": ("mask-too-late",),
    "stray-context": ("mask-too-late", "ranks-share-gpu"),
    "input-starved": ("cpu-limited",),
    "underfilled": ("straggler", "communication-bound", "launch-bound", "hang", "other-process"),
}
# A stall that most ranks have at once is theirs in common. On a few, or on each in turn, it makes them stragglers.
_MOST_RANKS, _AT_ONCE = 0.5, 0.75


def root_causes(findings: list[Finding]) -> list[Finding]:
    present = {finding.id for finding in findings}
    specific = [finding for finding in findings if present.isdisjoint(GIVES_WAY_TO.get(finding.id, ()))]
    return sorted(_without_echoes(specific), key=_importance)


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """A straggler, and the timing finding at its line, are one cause."""
    late = next((finding for finding in findings if finding.id == "straggler"), None)
    echoes = [f for f in findings if late and f is not late and f.share and str(f.location) == str(late.location)]
    if late is None or not echoes:
        return findings
    on_most_ranks = len(echoes[0].devices) > _MOST_RANKS * len(late.devices)
    if on_most_ranks and (late.share or 0) < _AT_ONCE * (echoes[0].share or 0):
        echoes[0].evidence.append(late.title)
        return [finding for finding in findings if finding is not late]
    late.evidence.append(echoes[0].title)
    if echoes[0].id != "host-work":
        late.fix, late.diff = echoes[0].fix, echoes[0].diff
    return [finding for finding in findings if finding is not echoes[0]]


def _importance(finding: Finding) -> tuple[object, ...]:
    ends_the_run = finding.explains_crash or finding.id == "hang"
    # More GPUs would only starve too, so not-parallelized comes after the timing findings.
    last = finding.id == "not-parallelized"
    order = not finding.explains_crash, not ends_the_run, finding.id == "killed", not finding.corrupts_training
    return *order, finding.severity == "info", last, -_gpus_lost(finding)


def _gpus_lost(finding: Finding) -> float:
    gpus = len(finding.devices)
    if finding.id in ("device-excluded", "single-rank"):
        return gpus
    if finding.id == "devices-take-turns":
        return gpus - 1
    unmeasured_share = 1.0 if finding.severity == "critical" else 0.05
    return max(gpus, 1) * (finding.share or unmeasured_share)
