"""From a recorded job to its diagnosis."""

import shlex
from collections.abc import Collection
from pathlib import PurePath

import numpy as np

from gpuwatch.analysis.blind_spots import blind_spots
from gpuwatch.analysis.diagnosis import Diagnosis, Finding, GpuSummary, Group, Span
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.rules.ranking import find_all
from gpuwatch.analysis.timing.pace import find_pace
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.views import flame_graph, gpu_rows, run_info, timeline
from gpuwatch.analysis.views.headline import add_headline
from gpuwatch.analysis.views.module_map import module_map
from gpuwatch.analysis.views.outside_loop import outside_loop


def diagnose(job: Job, ignore: Collection[str] = ()) -> Diagnosis:
    run = MeasuredRun(job)
    everything, failed_rules = find_all(run)
    findings = [finding for finding in everything if finding.id not in ignore]
    devices = {gpu: gpu_rows.describe_gpu(run, gpu, everything) for gpu in run.inventory.gpus}
    for row in (row for row in devices.values() if row.finding in ignore):
        row.sentence = f"Explained by `{row.finding}`, which is ignored."
        row.finding, row.sentence_is_title = None, False
    for finding in findings:
        finding.span = finding.span or _training_span(run, finding)
    edges = timeline.bin_edges(job.seconds)
    folded = [_typical_first(gpus, devices) for gpus in gpu_rows.fold(run, devices)]
    groups = [_group(run, gpus, devices, everything, edges) for gpus in folded]
    columns = {group.title: gpus[0] for group, gpus in zip(groups, folded, strict=True) if not gpus[0].hidden}
    lead = run.lead and run.samples[run.lead]
    executable, *arguments = (job.launchers or job.all_processes)[0].info.command or [""]
    diagnosis = Diagnosis(
        command=shlex.join([PurePath(executable).name, *arguments]),
        started=job.started,
        seconds=job.seconds,
        judged_from=job.since,
        outcome=job.outcome,
        exit_code=job.exit_code,
        virtual=job.virtual,
        hung=bool(run.hang),
        headline="",
        notes=run_info.notes(run),
        findings=findings,
        ignored=sorted({finding.id for finding in everything} & set(ignore)),
        devices=list(devices.values()),
        groups=groups,
        crash=run_info.crash(run),
        unjudged=blind_spots(run, failed_rules),
        steps=run.steps(run.lead) if run.lead else 0,
        layers=_layers(run),
        pace=find_pace(lead, job.world) if lead else None,
        host_time=flame_graph.host_time(lead) if lead and not run.ledgers else None,
        outside_loop=outside_loop(lead) if lead else [],
        ranks=run_info.ranks(run),
        module_map=module_map(run, columns),
        timeline=timeline.timeline(run, edges),
        hosts=run_info.hosts(job),
        not_measured=run_info.not_measured(run),
    )
    add_headline(run, diagnosis, devices)
    quoted = findings[0] if diagnosis.headline_quotes == "finding" else None
    for gpu, row in devices.items():
        if quoted and row.sentence_is_title and gpu.id in quoted.devices and row.finding == quoted.id:
            row.sentence, row.sentence_is_title = gpu_rows.what_it_did(run, gpu), False
    return diagnosis


def _layers(run: MeasuredRun) -> list[tuple[str, int]]:
    modules = run.lead.modules.values() if run.lead else ()
    return [(module.kind, module.parameter_bytes) for module in modules if module.parameter_bytes]


def _training_span(run: MeasuredRun, finding: Finding) -> Span | None:
    """A fault of placement lasts as long as the loop."""
    steady = run.samples[run.lead].phases.spans(Phase.STEADY) if run.lead else []
    return (steady[0][0], steady[-1][1]) if steady and finding.devices else None


def _typical_first(gpus: list[Gpu], devices: dict[Gpu, GpuSummary]) -> list[Gpu]:
    typical = sorted(gpus, key=lambda gpu: devices[gpu].busy_share or 0)[(len(gpus) - 1) // 2]
    return [typical, *(gpu for gpu in gpus if gpu is not typical)]


def _group(
    run: MeasuredRun, gpus: list[Gpu], devices: dict[Gpu, GpuSummary], findings: list[Finding], edges: np.ndarray
) -> Group:
    typical, ledger = gpus[0], run.ledgers.get(gpus[0])
    members = [*filter(set(gpus).__contains__, devices)]
    group = Group(
        title=gpu_rows.group_title(members, devices), members=[gpu.id for gpu in members], typical=devices[typical]
    )
    group.outlier = len(devices) > 4 and len(gpus) <= len(devices) / 4 and not typical.hidden
    idle: dict[str, np.ndarray] = {}
    if ledger:
        samples = ledger.samples
        idle = ledger.idle_in_loop(gpu_rows.placement_cause(typical, findings))
        group.idle_flame = flame_graph.flame(samples, idle, f"{typical.title} idle")
        group.idle_modules = flame_graph.modules_during(samples, ledger.all_idle * samples.steady)
    group.track = timeline.track(gpus, ledger, idle, edges)
    if run.job.since:
        timeline.add_earlier(group.track, gpus, edges, run.earlier, run.job.since)
    return group
