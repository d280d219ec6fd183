"""From the logs of a run to its diagnosis."""

from __future__ import annotations

import shlex
from collections.abc import Collection
from pathlib import PurePath

import numpy as np

from gpuwatch.analysis.board import Board
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.gaps import gaps
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.ledger import OTHER_GPU
from gpuwatch.analysis.model import Diagnosis, Finding, Gpu, Group, Span
from gpuwatch.analysis.pace import find_pace
from gpuwatch.analysis.phases import Phase
from gpuwatch.analysis.rules import find_all
from gpuwatch.analysis.views import circumstances, flames, gpus, timeline
from gpuwatch.analysis.views.headline import headline
from gpuwatch.analysis.views.module_map import module_map
from gpuwatch.recording.log import Log


def diagnose(logs: list[Log], ignore: Collection[str] = (), live: bool | None = None) -> Diagnosis:
    job = Job(logs, live)
    evidence = Evidence(job)
    everything = find_all(evidence)
    findings = [finding for finding in everything if finding.id not in ignore]
    devices = {board: gpus.describe_gpu(evidence, board, everything) for board in evidence.hardware.boards}
    for gpu in devices.values():
        if gpu.finding in ignore:
            gpu.finding, gpu.sentence = None, f"Explained by `{gpu.finding}`, which is ignored."
    for finding in findings:
        finding.span = finding.span or _training_span(evidence, finding)
    edges = timeline.bin_edges(job.seconds)
    folded = [_typical_first(boards, devices) for boards in gpus.fold(evidence, devices)]
    groups = [_group(evidence, boards, devices, everything, edges) for boards in folded]
    lead = evidence.lead and evidence.samples[evidence.lead]
    program, *arguments = (job.launchers or job.everyone)[0].process.command or [""]
    diagnosis = Diagnosis(
        command=shlex.join([PurePath(program).name, *arguments]),
        started=job.started,
        seconds=job.seconds,
        judged_from=job.since,
        outcome=job.outcome,
        exit_code=job.exit_code,
        virtual=job.virtual,
        headline="",
        notes=circumstances.notes(evidence),
        findings=findings,
        ignored=sorted({finding.id for finding in everything} & set(ignore)),
        devices=list(devices.values()),
        groups=groups,
        crash=circumstances.crash(evidence),
        unjudged=gaps(evidence),
        steps=evidence.steps(evidence.lead) if evidence.lead else 0,
        layers=_layers(evidence),
        pace=find_pace(lead, job.world) if lead else None,
        host_time=flames.host_time(lead) if lead and not evidence.accounts else None,
        ranks=circumstances.ranks(evidence),
        module_map=module_map(
            evidence, {g.title: b[0] for g, b in zip(groups, folded, strict=True) if not b[0].hidden}
        ),
        timeline=timeline.timeline(evidence, edges),
        hosts=circumstances.hosts(job),
        not_measured=circumstances.not_measured(evidence),
    )
    diagnosis.headline = headline(evidence, diagnosis, devices)
    for board, gpu in devices.items():
        if gpu.finding and gpu.sentence in diagnosis.headline:
            gpu.sentence = gpus.what_it_did(evidence, board)
    return diagnosis


def _layers(evidence: Evidence) -> list[tuple[str, int]]:
    modules = evidence.lead.modules.values() if evidence.lead else ()
    return [(module.kind, module.parameter_bytes) for module in modules if module.parameter_bytes]


def _training_span(evidence: Evidence, finding: Finding) -> Span | None:
    """A fault of placement lasts as long as the loop."""
    steady = evidence.samples[evidence.lead].phases.spans(Phase.STEADY) if evidence.lead else []
    return (steady[0][0], steady[-1][1]) if steady and finding.devices else None


def _typical_first(boards: list[Board], devices: dict[Board, Gpu]) -> list[Board]:
    typical = sorted(boards, key=lambda board: devices[board].busy_share or 0)[(len(boards) - 1) // 2]
    return [typical, *(board for board in boards if board is not typical)]


def _group(
    evidence: Evidence, boards: list[Board], devices: dict[Board, Gpu], findings: list[Finding], edges: np.ndarray
) -> Group:
    typical, account = boards[0], evidence.accounts.get(boards[0])
    members = [*filter(set(boards).__contains__, devices)]
    group = Group(
        title=gpus.group_title(members, devices), members=[board.id for board in members], typical=devices[typical]
    )
    group.outlier = len(devices) > 4 and len(boards) <= len(devices) / 4 and not typical.hidden
    idle: dict[str, np.ndarray] = {}
    if account:
        samples = account.samples
        for cause in account.causes:
            name = gpus.placement_cause(typical, findings) if cause == OTHER_GPU else cause
            idle[name] = idle.get(name, 0) + account.seconds_in(cause) * samples.in_loop
        group.idle_flame = flames.flame(samples, idle, f"{typical.title} idle")
        group.idle_modules = flames.modules_during(samples, account.all_idle * samples.steady)
    group.track = timeline.track(boards, account, idle, edges)
    if evidence.job.since:
        timeline.add_earlier(group.track, boards, edges, evidence.job.since)
    return group
