"""The rules, a small function each. docs/extending.md says how to add one."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gpuwatch.analysis.catalog import needs
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules import (
    cards,
    gradients,
    hang,
    host,
    killed,
    launching,
    loading,
    placement,
    ranks,
    replicas,
    sampling,
    splitting,
    turns,
    visibility,
    waiting,
    wrappers,
)
from gpuwatch.analysis.rules.precedence import root_causes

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
    turns.devices_take_turns,
    placement.not_parallelized,
    ranks.single_rank,
]
JOB_RULES: list[Callable[[Evidence], Iterable[Finding]]] = [
    hang.hang,
    killed.killed,
    gradients.gradients_not_synced,
    sampling.ranks_same_data,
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


def find_all(evidence: Evidence) -> list[Finding]:
    """Most important first."""
    found: dict[tuple[object, ...], Finding] = {}
    for program in evidence.job.programs:
        for finding in (finding for rule in PROCESS_RULES for finding in _apply(rule, evidence, program)):
            first = found.setdefault((finding.id, str(finding.location)), finding)
            first.devices = list(dict.fromkeys(first.devices + finding.devices))
    findings = [*found.values(), *(finding for rule in JOB_RULES for finding in _apply(rule, evidence))]
    failed = {source for program in evidence.job.programs for source in program.failures}
    return root_causes([finding for finding in findings if failed.isdisjoint(needs(finding.id))])


def _apply(rule: Callable[..., Iterable[Finding]], evidence: Evidence, *program: Program) -> list[Finding]:
    """A rule that fails costs its own findings, not the report."""
    try:
        return list(rule(evidence, *program))
    except Exception as error:
        evidence.failed_rules[rule.__name__] = error
        return []
