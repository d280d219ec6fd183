"""The rules, a small function each, and the order of their findings. docs/extending.md says how to add one."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules import (
    agreement,
    cards,
    host,
    launching,
    loading,
    placement,
    ranks,
    replicas,
    splitting,
    visibility,
    waiting,
    wrappers,
)

PROCESS_RULES: list[Callable[[Evidence, Program], Iterable[Finding]]] = [
    visibility.cuda_unavailable,
    visibility.mask_too_late,
    visibility.device_order,
    replicas.uncopied,
    wrappers.misused_wrappers,
    splitting.split_mismatch,
    splitting.batch_too_small,
    splitting.device_excluded,
    splitting.gather_imbalance,
    placement.model_on_cpu,
    placement.devices_take_turns,
    placement.not_parallelized,
    ranks.single_rank,
]
JOB_RULES: list[Callable[[Evidence], Iterable[Finding]]] = [
    waiting.hang,
    agreement.gradients_not_synced,
    agreement.ranks_same_data,
    ranks.ranks_share_gpu,
    ranks.stray_context,
    waiting.straggler,
    waiting.communication_bound,
    loading.input_starved,
    loading.worker_respawn,
    loading.cpu_limited,
    host.host_work,
    launching.host_sync,
    launching.slow_copy,
    host.checkpoint_stall,
    launching.launch_bound,
    host.recompiling,
    host.gc_pause,
    launching.debug_mode,
    cards.throttled,
    cards.other_process,
    cards.underfilled,
]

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
    "unregistered-tensor": ("replica-uses-original",),
    "batch-too-small": ("split-mismatch",),
    "model-on-cpu": ("cuda-unavailable",),
    "device-excluded": ("mask-too-late",),
    "device-order": ("mask-too-late",),
    "ranks-share-gpu": ("mask-too-late",),
    "stray-context": ("mask-too-late", "ranks-share-gpu"),
    "input-starved": ("cpu-limited",),
    "underfilled": ("straggler", "communication-bound", "launch-bound", "hang", "other-process"),
}
# The same wait on most ranks is theirs in common; on a few, it is what makes them stragglers.
_MOST_RANKS = 0.5


def find_all(evidence: Evidence) -> list[Finding]:
    """Most important first."""
    found: dict[tuple[object, ...], Finding] = {}
    for program in evidence.job.programs:
        for finding in (finding for rule in PROCESS_RULES for finding in _apply(rule, evidence, program)):
            first = found.setdefault((finding.id, str(finding.location)), finding)
            first.devices = list(dict.fromkeys(first.devices + finding.devices))
    findings = [*found.values(), *(finding for rule in JOB_RULES for finding in _apply(rule, evidence))]
    present = {finding.id for finding in findings}
    findings = [finding for finding in findings if present.isdisjoint(GIVES_WAY_TO.get(finding.id, ()))]
    return sorted(_without_echoes(findings), key=_importance)


def _apply(rule: Callable[..., Iterable[Finding]], evidence: Evidence, *program: Program) -> list[Finding]:
    """A rule that fails costs its own findings, not the report."""
    try:
        return list(rule(evidence, *program))
    except Exception as error:
        evidence.failed_rules[rule.__name__] = error
        return []


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """A straggler, and the timing finding at its line, are one cause."""
    late = next((finding for finding in findings if finding.id == "straggler"), None)
    echoes = [f for f in findings if late and f is not late and f.share and str(f.location) == str(late.location)]
    if late is None or not echoes:
        return findings
    if len(echoes[0].devices) > _MOST_RANKS * len(late.devices):
        echoes[0].evidence.append(late.title)
        return [finding for finding in findings if finding is not late]
    late.evidence.append(echoes[0].title)
    if echoes[0].id != "host-work":
        late.fix, late.diff = echoes[0].fix, echoes[0].diff
    return [finding for finding in findings if finding is not echoes[0]]


def _importance(finding: Finding) -> tuple[object, ...]:
    leaves_whole_gpus_idle = finding.share is None and finding.severity == "critical"
    lost = max(len(finding.devices), 1) * (finding.share or (1.0 if leaves_whole_gpus_idle else 0.05))
    if finding.id in ("device-excluded", "single-rank", "devices-take-turns"):
        lost = len(finding.devices) - (finding.id == "devices-take-turns")
    # More GPUs would only starve too, so not-parallelized comes after the timing findings.
    last = finding.id == "not-parallelized"
    return not finding.explains_crash, not finding.corrupts_training, finding.severity == "info", last, -lost
