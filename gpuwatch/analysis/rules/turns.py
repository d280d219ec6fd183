"""A model's layers span GPUs, which wait for each other."""

from __future__ import annotations

from collections.abc import Iterator

from gpuwatch.analysis import model, syntax, words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import how_to_use_gpus
from gpuwatch.analysis.ledger import shares_by_nvml
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Call, Program
from gpuwatch.analysis.rules.common import (
    boards_at,
    data_parallels,
    heaviest,
    ids,
    work_of,
)
from gpuwatch.recording.facts import Handoff

_SUBSTANTIAL_WORK = 0.25
_OVERLAPPING = 1.3  # GPUs that take turns are busy 100% of the time between them, at most


def devices_take_turns(evidence: Evidence, program: Program) -> Iterator[Finding]:
    sites = program.sites
    handoffs = [(sites[each.source], sites[each.target]) for each in program.log.all(Handoff) if each.dependent]
    devices = list(dict.fromkeys(site.device for pair in handoffs for site in pair))
    replicating = {wrapper.id for wrapper in data_parallels(program)}
    calls = [
        call
        for call in program.calls
        if call.site.wrapper not in replicating and (call.site.device in devices or not call.work)
    ]
    boards = boards_at(evidence, program, devices)
    if len(boards) < 2 or _is_pipelined(calls) or _overlap(evidence, program, boards):
        return
    if work_of(calls) < _SUBSTANTIAL_WORK * work_of(program.calls):
        return
    source, target = handoffs[0]
    parts = [
        f"{words.listing((f'`{name}`' for name in _parts_on(program, calls, device)), 3)} on {board.title}"
        for device, board in zip(devices, boards, strict=False)
    ]
    peaks, smallest = sum(board.tensor_peak(program) for board in boards), min(board.memory or 0 for board in boards)
    ceiling = words.percent(1 / len(boards))
    facts = [
        f"The layers are spread out: {'; '.join(parts[:4])}.",
        (
            f"`{program.label(target.module)}` on cuda:{target.device} needs the output of what ran on "
            f"cuda:{source.device}, up to `{program.label(source.module)}`. So each GPU works {ceiling} of the time "
            "at best, on average."
        ),
    ]
    needs_several = bool(smallest) and peaks > 0.9 * smallest and not evidence.job.virtual
    if needs_several:
        facts.append(f"Its tensors peak at {words.size(peaks)}, which does not fit one card's {words.size(smallest)}.")
        fix = (
            f"The model needs several cards, so {ceiling} is the ceiling of this layout. To pass it, split each batch "
            "into micro-batches with `torch.distributed.pipelining`, or shard the model with FSDP."
        )
    else:
        if not evidence.job.virtual and smallest and peaks:
            facts.append(f"Its tensors peak at {words.size(peaks)} in all, and one card has {words.size(smallest)}.")
        keep = "drop `device_map`, keep it whole" if syntax.keywords(program, "device_map") else "keep it whole"
        fix = (
            f"If the model fits one card, {keep}, and give each GPU its own copy and its own part of the batch. "
            f"{how_to_use_gpus(program, len(boards))}"
        )
    yield Finding(
        id="devices-take-turns",
        severity="info" if needs_several else "warning",
        devices=ids(boards),
        title=f"{titles(boards)} take turns: each holds some of the layers, and waits while the "
        f"{words.agreeing(len(boards) - 1, 'other works', 'others work')}.",
        evidence=facts,
        fix=fix,
        location=program.locate(target.stack),
        modules=[program.path(site.module) for site in (source, target)],
    )


def _parts_on(program: Program, calls: list[Call], device: int) -> Iterator[str]:
    """The largest parts of the model that ran wholly on one device."""
    working = [call.site for call in calls if call.work]
    mixed = {each.id for site in working if site.device != device for each in program.lineage(site.module)}
    for site in working:
        if site.device == device:
            yield program.label(
                next((each.id for each in program.lineage(site.module) if each.id not in mixed), site.module)
            )


def _is_pipelined(calls: list[Call]) -> bool:
    """Each layer runs several times for one call of the model, on parts of its batch."""
    whole, layer = heaviest(calls), max(calls, key=lambda call: call.work)
    if whole is None or not whole.site.shape or not layer.site.shape:
        return False
    return layer.count >= 1.5 * whole.count and layer.site.shape[0] < whole.site.shape[0]


def _overlap(evidence: Evidence, program: Program, boards: list[Board]) -> bool:
    shares = [shares_by_nvml(board, evidence.samples[program].phases) for board in boards]
    return sum(each[model.BUSY] for each in shares if each) > _OVERLAPPING
