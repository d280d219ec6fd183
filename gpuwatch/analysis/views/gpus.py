"""Each GPU's answer, and the folding of GPUs that fared alike."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal

import numpy as np

from gpuwatch.analysis import model, words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.catalog import PLACEMENT
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.gaps import all_work_was_seen
from gpuwatch.analysis.hardware import mask_of
from gpuwatch.analysis.ledger import OTHER_GPU, shares_by_nvml, whole_run, with_hang
from gpuwatch.analysis.model import Finding, Gpu
from gpuwatch.analysis.phases import Phase, Phases, find_phases
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import what_was_seen

_UNFOLDED, _MOST_GROUPS = 4, 12
_ALIKE = 0.1  # ledgers that differ by less, in every entry
_WORTH_A_WORD = 0.15
_CAUSE_PHRASES = {
    model.UNEXPLAINED: "for no reason that was seen",
    model.WAITING_ON_PEERS: "waiting for other ranks",
}


def phases_of(evidence: Evidence, board: Board) -> Phases:
    program = next(iter(board.workers), evidence.lead)
    return evidence.samples[program].phases if program else find_phases(evidence.job.everyone[0], evidence.job.seconds)


def placement_cause(board: Board, findings: list[Finding]) -> str:
    """The ledger entry for the time in which a GPU had no work because of where the modules ran."""
    causes = (*PLACEMENT, "other-process")
    return next((f.id for f in findings if board.id in f.devices and f.id in causes), model.UNEXPLAINED)


def describe_gpu(evidence: Evidence, board: Board, findings: list[Finding]) -> Gpu:
    gpu = Gpu(
        id=board.id,
        label=board.label,
        title=board.title,
        host=board.host,
        uuid=None if evidence.job.virtual else board.uuid,
        name=board.name,
        card_index=board.card_index,
        ranks=[program.rank for program in board.workers if program.rank is not None and program.world > 1],
        state=_state(evidence, board),
        module_calls=board.module_calls,
        memory_total=None if evidence.job.virtual else board.memory,
        memory_peak=board.memory_peak,
        power_mean=_mean(board, "power"),
        clock_mean=_mean(board, "clock"),
    )
    if board.hidden:
        gpu.status, gpu.sentence = "hidden", _why_hidden(evidence, board)
        return gpu
    phases = phases_of(evidence, board)
    if shares := _shares(evidence, board, placement_cause(board, findings)):
        gpu.ledger = whole_run(shares, phases)
        shares = with_hang(shares, phases) if board.workers else shares
        gpu.busy_share, gpu.idle_by_cause = shares[model.BUSY], {k: v for k, v in shares.items() if k != model.BUSY}
    if gpu.busy_share is None:
        gpu.status = {"working": "stuck" if evidence.hang else "got work", "idle": "no work"}.get(gpu.state, "unknown")
    elif gpu.busy_share >= 0.5:
        gpu.status = f"busy {words.percent(gpu.busy_share)}"
    else:
        gpu.status = f"idle {words.percent(1 - gpu.busy_share)}"
    naming_it = [finding for finding in findings if board.id in finding.devices]
    own = [each for each in naming_it if each.severity != "info" or not board.workers or each.id in PLACEMENT]
    gpu.finding, gpu.sentence = (own[0].id, own[0].title) if own else (None, _without_finding(evidence, board, gpu))
    if gpu.finding == "straggler":
        gpu.sentence = _part_in_the_wait(evidence, board.workers[0])
    return gpu


def _state(evidence: Evidence, board: Board) -> Literal["working", "idle", "hidden", "unknown"]:
    if board.hidden or board.workers:
        return "hidden" if board.hidden else "working"
    return "idle" if all_work_was_seen(evidence.job, board) else "unknown"


def _part_in_the_wait(evidence: Evidence, program: Program) -> str:
    late = evidence.waits.late
    culprit = max(late, key=lambda each: late[each].seconds)
    if program in late and late[program].seconds >= late[culprit].seconds / 2:
        return "Comes late, and the other ranks wait for it."
    return f"Waits for rank {culprit.rank}."


def _mean(board: Board, column: str) -> float | None:
    values = board.readings.get(column, np.zeros(0)).astype(np.float64)
    return float(np.nanmean(values)) if np.isfinite(values).any() else None


def _shares(evidence: Evidence, board: Board, placement: str) -> dict[str, float] | None:
    if account := evidence.accounts.get(board):
        shares, renamed = account.shares, OTHER_GPU
    elif board.workers and (board.others_work or not evidence.samples[board.workers[0]].long_enough):
        return None  # NVML cannot tell this run's work from another program's, or from its start-up
    elif by_nvml := shares_by_nvml(board, phases_of(evidence, board)):
        shares, renamed = by_nvml, "" if board.workers else model.UNEXPLAINED
        # The work that NVML saw was not this run's.
        if board.others and not board.workers and all_work_was_seen(evidence.job, board):
            shares = {model.BUSY: 0.0, model.UNEXPLAINED: 1.0}
    else:
        return None
    named: dict[str, float] = defaultdict(float)
    for entry, share in shares.items():
        named[placement if entry == renamed else entry] += share
    return {entry: share for entry, share in named.items() if share or entry == model.BUSY}


def _why_hidden(evidence: Evidence, board: Board) -> str:
    if board.mig:
        return "In MIG mode: CUDA sees its slices, which NVML has no utilization for."
    masks = {
        mask_of(program) for program in evidence.job.programs or evidence.job.launchers if program.host == board.host
    }
    mask = masks.pop() if len(masks) == 1 else None
    return "Hidden from this run." if mask is None else f"Hidden from this run by `CUDA_VISIBLE_DEVICES={mask}`."


def what_it_did(evidence: Evidence, board: Board) -> str:
    """For a GPU whose cause the headline has already given."""
    if not board.workers:
        return " ".join(what_was_seen(evidence, [board])) or "Got no work."
    if account := evidence.accounts.get(board):
        steady = account.samples.phases.seconds(Phase.STEADY)
        worked = words.duration(account.shares[model.BUSY] * steady)
        then = f" Then it computed nothing for {words.duration(evidence.hang.seconds)}." if evidence.hang else ""
        return f"Worked for {worked} in {words.duration(steady)} of steady training.{then}"
    if board.module_calls:
        return f"Ran {words.count(board.module_calls, 'observed module call')}."
    return "Held this run's tensors."


def _without_finding(evidence: Evidence, board: Board, gpu: Gpu) -> str:
    if gpu.state == "unknown":
        return "What ran on it was not recorded."
    if not board.workers:
        if (gpu.busy_share or 0) >= _WORTH_A_WORD:
            return "Busy with work that is in no module call, such as plain tensor operations."
        ranks = sum(program.host == board.host for program in evidence.job.ranks.values())
        started = [f"The job has {words.count(ranks, 'rank')} on this host."] if ranks else []
        return " ".join(["Idle, and no rule explains why.", *what_was_seen(evidence, [board]), *started])
    ran = what_it_did(evidence, board)
    if not gpu.idle_by_cause:
        return ran
    cause, share = max(gpu.idle_by_cause.items(), key=lambda pair: pair[1])
    if 1 - (gpu.busy_share or 0) < _WORTH_A_WORD:
        return "Kept busy."
    phrase = _CAUSE_PHRASES.get(cause, f"under `{cause}`, too little or too seldom for a finding")
    return f"{ran} Idle {words.percent(share)} of the time {phrase}."


def fold(evidence: Evidence, gpus: dict[Board, Gpu]) -> list[list[Board]]:
    if len(gpus) <= _UNFOLDED:
        return [[board] for board in gpus]
    tolerance = _ALIKE
    while len(groups := _cluster(evidence, gpus, tolerance)) > _MOST_GROUPS and tolerance < 1:
        tolerance *= 2
    return groups


def _cluster(evidence: Evidence, gpus: dict[Board, Gpu], tolerance: float) -> list[list[Board]]:
    def traits(board: Board) -> dict[str, float]:
        program = next(iter(board.workers), None)
        late = evidence.waits.late.get(program) if program else None
        lateness = late.seconds / evidence.job.seconds if late else 0.0
        return {"late": lateness, model.BUSY: gpus[board].busy_share or 0, **(gpus[board].idle_by_cause or {})}

    groups: list[tuple[tuple[object, ...], dict[str, float], list[Board]]] = []
    for board, gpu in gpus.items():
        kind, own = (gpu.state, gpu.finding, gpu.busy_share is None), traits(board)
        for other_kind, other, members in groups:
            if kind == other_kind and all(abs(own.get(k, 0) - other.get(k, 0)) <= tolerance for k in own | other):
                members.append(board)
                break
        else:
            groups.append((kind, own, [board]))
    return [members for _, _, members in groups]


def group_title(boards: list[Board], gpus: dict[Board, Gpu]) -> str:
    ranks = [rank for board in boards for rank in gpus[board].ranks]
    name = f"{len(boards)} hidden cards" if len(boards) > 2 and boards[0].hidden else titles(boards)
    return f"{name} ({words.numbered('rank', ranks)})" if ranks else name
