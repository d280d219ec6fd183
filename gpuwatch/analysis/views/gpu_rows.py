"""Describes each GPU, and groups GPUs with similar results."""

from typing import Literal

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.blind_spots import all_work_was_seen
from gpuwatch.analysis.diagnosis import Finding, GpuSummary
from gpuwatch.analysis.gpu_shares import gpu_shares
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.gpus.inventory import mask_of
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.rules.helpers import what_was_seen
from gpuwatch.analysis.rules.registry import Family, all_rules
from gpuwatch.analysis.timing.phases import Phase

_UNFOLDED, _MOST_GROUPS = 4, 12
_ALIKE = 0.1  # ledgers that differ by less, in every entry
_WORTH_A_WORD = 0.15
_CAUSE_PHRASES = {
    causes.UNEXPLAINED: "for an unknown reason",
    causes.WAITING_ON_PEERS: "waiting for other ranks",
}


def placement_cause(gpu: Gpu, findings: list[Finding]) -> str:
    """The ledger entry for the time in which a GPU had no work because of where the modules ran."""
    ids = (f.id for f in findings if gpu.id in f.devices and all_rules()[f.id].explains_unused_gpus)
    return next(ids, causes.UNEXPLAINED)


def describe_gpu(run: MeasuredRun, gpu: Gpu, findings: list[Finding]) -> GpuSummary:
    summary = GpuSummary(
        id=gpu.id,
        label=gpu.label,
        title=gpu.title,
        host=gpu.host,
        uuid=None if run.job.virtual else gpu.uuid,
        name=gpu.name,
        cuda_index=gpu.number,
        card_index=gpu.card_index,
        held_by_others=bool(gpu.others),
        ranks=[process.rank for process in gpu.processes if process.rank is not None and process.world > 1],
        state=_state(run, gpu),
        module_calls=gpu.module_calls,
        memory_total=None if run.job.virtual else gpu.memory,
        memory_peak=gpu.memory_peak,
        power_mean=_mean(gpu, "power"),
        clock_mean=_mean(gpu, "clock"),
    )
    if gpu.hidden:
        summary.status, summary.sentence = "hidden", _why_hidden(run, gpu)
        return summary
    if shares := gpu_shares(run, gpu, placement_cause(gpu, findings)):
        summary.busy_share, summary.ledger = shares[0][causes.BUSY], shares[1]
        summary.idle_by_cause = {entry: share for entry, share in shares[0].items() if entry != causes.BUSY}
    ledger = None if run.hang else run.ledgers.get(gpu)
    busy = summary.loop_busy_share = ledger.loop_busy_share if ledger else summary.busy_share
    if busy is None:
        without_timing = {"working": "stuck" if run.hang else "got work", "idle": "no work"}
        summary.status = without_timing.get(summary.state, "unknown")
    elif busy >= 0.5:
        summary.status = f"busy {words.percent(busy)}"
    else:
        summary.status = f"idle {words.percent(1 - busy)}"
    for finding in (each for each in findings if gpu.id in each.devices):
        if finding.severity != "info" or not gpu.processes or all_rules()[finding.id].family is Family.PLACEMENT:
            summary.finding, summary.sentence = finding.id, finding.roles.get(gpu.id, finding.title)
            summary.sentence_is_title = gpu.id not in finding.roles
            return summary
    summary.sentence = _without_finding(run, gpu, summary)
    return summary


def _state(run: MeasuredRun, gpu: Gpu) -> Literal["working", "idle", "hidden", "unknown"]:
    if gpu.hidden or gpu.processes:
        return "hidden" if gpu.hidden else "working"
    return "idle" if all_work_was_seen(run.job, gpu) else "unknown"


def _mean(gpu: Gpu, column: str) -> float | None:
    values = gpu.readings.get(column, np.zeros(0)).astype(np.float64)
    return float(np.nanmean(values)) if np.isfinite(values).any() else None


def _why_hidden(run: MeasuredRun, gpu: Gpu) -> str:
    if gpu.mig:
        return "In MIG mode: CUDA sees its slices, which NVML has no utilization for."
    masks = {mask_of(process) for process in run.job.processes or run.job.launchers if process.host == gpu.host}
    mask = masks.pop() if len(masks) == 1 else None
    return "Hidden from this run." if mask is None else f"Hidden from this run by `CUDA_VISIBLE_DEVICES={mask}`."


def what_it_did(run: MeasuredRun, gpu: Gpu) -> str:
    """For a GPU whose cause the headline has already given."""
    if not gpu.processes:
        return " ".join(what_was_seen(run, [gpu])) or "Got no work."
    if ledger := run.ledgers.get(gpu):
        loop = ledger.samples.phases.seconds(Phase.STEADY) + ledger.samples.phases.seconds(Phase.EVALUATION)
        worked = words.duration(ledger.loop_busy_share * loop)
        then = f" Then it computed nothing for {words.duration(run.hang.seconds)}." if run.hang else ""
        return f"Worked for {worked} in {words.duration(loop)} of the training loop.{then}"
    if gpu.module_calls:
        return f"Ran {words.count(gpu.module_calls, 'observed module call')}."
    return "Held this run's tensors."


def _without_finding(run: MeasuredRun, gpu: Gpu, summary: GpuSummary) -> str:
    if summary.state == "unknown":
        return "What ran on it was not recorded."
    if not gpu.processes:
        if (summary.busy_share or 0) >= _WORTH_A_WORD:
            return "Busy with work outside any module call, such as plain tensor operations."
        ranks = sum(process.host == gpu.host for process in run.job.ranks.values())
        started = [f"The job has {words.count(ranks, 'rank')} on this host."] if ranks else []
        return " ".join(["Idle, and gpuwatch cannot tell why.", *what_was_seen(run, [gpu]), *started])
    ran = what_it_did(run, gpu)
    if not summary.idle_by_cause:
        return ran
    cause, share = max(summary.idle_by_cause.items(), key=lambda pair: pair[1])
    if 1 - (summary.loop_busy_share or 0) < _WORTH_A_WORD:
        return "Kept busy."
    phrase = _CAUSE_PHRASES.get(cause, f"because of `{cause}`, which is too small or too rare for a finding")
    return f"{ran} Idle {words.percent(share)} of the time {phrase}."


def fold(run: MeasuredRun, summaries: dict[Gpu, GpuSummary]) -> list[list[Gpu]]:
    if len(summaries) <= _UNFOLDED:
        return [[gpu] for gpu in summaries]
    tolerance = _ALIKE
    while len(groups := _cluster(run, summaries, tolerance)) > _MOST_GROUPS and tolerance < 1:
        tolerance *= 2
    return groups


def _cluster(run: MeasuredRun, summaries: dict[Gpu, GpuSummary], tolerance: float) -> list[list[Gpu]]:
    def traits(gpu: Gpu) -> dict[str, float]:
        process = next(iter(gpu.processes), None)
        late = run.waits.late.get(process) if process else None
        lateness = late.seconds / run.job.seconds if late else 0.0
        return {"late": lateness, causes.BUSY: summaries[gpu].busy_share or 0, **(summaries[gpu].idle_by_cause or {})}

    groups: list[tuple[tuple[object, ...], dict[str, float], list[Gpu]]] = []
    for gpu, summary in summaries.items():
        kind, own = (summary.state, summary.finding, summary.busy_share is None), traits(gpu)
        for other_kind, other, members in groups:
            if kind == other_kind and all(abs(own.get(k, 0) - other.get(k, 0)) <= tolerance for k in own | other):
                members.append(gpu)
                break
        else:
            groups.append((kind, own, [gpu]))
    return [members for _, _, members in groups]


def group_title(gpus: list[Gpu], summaries: dict[Gpu, GpuSummary]) -> str:
    ranks = [rank for gpu in gpus for rank in summaries[gpu].ranks]
    name = f"{len(gpus)} hidden GPUs" if len(gpus) > 2 and gpus[0].hidden else titles(gpus)
    return f"{name} ({words.numbered('rank', ranks)})" if ranks else name
