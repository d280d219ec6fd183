"""No wrapper is at fault: the model itself sits on too few devices, or on the wrong ones."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gpuwatch.analysis import edits, model, syntax, words
from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of, how_to_use_gpus, settings_call
from gpuwatch.analysis.ledger import shares_by_nvml
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.program import Call, Program
from gpuwatch.analysis.rules.common import (
    boards_at,
    count_of,
    crashed_with,
    data_parallels,
    heaviest,
    ids,
    what_was_seen,
    work_of,
)
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import CPU, NONE, Choice, Context, Frame, Handoff, Observation

_MOST_WORK, _SUBSTANTIAL_WORK = 0.8, 0.25
_FEWEST_CALLS, _LONG_FORWARD_SECONDS = 3, 2.0
_NUMBERED = r"cuda:\d|\.(cuda|to)\(\d"
_OVERLAPPING = 1.3  # GPUs that take turns are busy 100% of the time between them, at most


def _calling_line(program: Program, calls: list[Call]) -> Location | None:
    call, steps = heaviest(calls), program.events_of("step")
    return program.locate(call.site.stack if call else steps[0].series.stack if steps else NONE)


def _root(program: Program, calls: list[Call]) -> int:
    call = heaviest(calls)
    return program.lineage(call.site.module)[0].id if call else NONE


def chosen_index(program: Program) -> Frame | None:
    """A line that ran and named a GPU by its number."""
    if choice := program.log.last(Choice):
        return program.user_frame(choice.stack)
    first_uses = filter(None, (program.user_frame(context.stack) for context in program.log.all(Context)))
    return next((frame for frame in first_uses if re.search(_NUMBERED, program.line_of(frame))), None)


def not_parallelized(evidence: Evidence, program: Program) -> Iterator[Finding]:
    work = {device: amount for device, amount in program.work_by_device.items() if device >= 0}
    if not work or program.world > 1:
        return
    device = max(work, key=work.__getitem__)
    calls = [call for call in program.calls if call.site.device == device and call.site.wrapper == NONE]
    bare = work_of(calls) if work_of(program.calls) else work[device]
    used = boards_at(evidence, program, [device])
    # A small wrapped part, beside a large bare one, does not make use of a GPU.
    bare_on = {call.site.device for call in program.calls if call.work and call.site.wrapper == NONE} | {device}
    visible = evidence.hardware.visible(program)
    others = [board for index, board in visible.items() if index not in bare_on and board.workers in ([], [program])]
    others = [board for board in others if not board.workers or work_of(program.calls)]
    if not used or not others or bare < _MOST_WORK * sum(work.values()):
        return
    free, root, framework = (
        [board for board in others if not board.others],
        _root(program, calls),
        framework_of(program),
    )
    asked = (
        "only a small wrapped part uses" if any(board.workers for board in others) else "nothing in the script asks for"
    )
    choice = chosen_index(program)
    # A model that was placed before the watch began leaves only the source to go by.
    placed_earlier = any(context.stack == NONE for context in program.log.all(Context))
    texts = [*program.process.command, *(program.sources.values() if placed_earlier else ())]
    on_purpose = bool(choice or device or any(re.search(_NUMBERED, text) for text in texts))
    observation = program.log.last(Observation)
    facts = what_was_seen(evidence, free or others, program)
    if observation and observation.compiled:
        facts.append("Inside compiled code, placement is inferred from the devices of the parameters.")
    if not free:
        facts.append(f"Other programs hold {titles(others)}.")
    elif on_purpose:
        facts.append(f"The script chose {used[0].title}{at(program.location_of(choice))}, so this may be as intended.")
    settings = settings_call(program) if framework == "lightning" else None
    gpus = len(free or others) + 1
    yield Finding(
        id="not-parallelized",
        severity="warning" if free and not on_purpose else "info",
        devices=ids(free),
        title=f"{f'`{program.kind(root)}`' if root != NONE else 'The model'} runs on {used[0].title} alone, and "
        f"{asked} {titles(free or others)}.",
        evidence=facts,
        fix=how_to_use_gpus(program, gpus),
        location=syntax.place(settings) or _calling_line(program, calls),
        diff=edits.diff(edits.set_keywords(settings, devices=gpus)),
        modules=[program.path(root)] if root != NONE else [],
    )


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
        uses_map = syntax.find(program, lambda node: isinstance(node, ast.keyword) and node.arg == "device_map")
        fix = (
            f"If the model fits one card, {'drop `device_map`, ' * bool(uses_map)}keep it whole, and give each GPU "
            f"its own copy and its own part of the batch. {how_to_use_gpus(program, len(boards))}"
        )
    yield Finding(
        id="devices-take-turns",
        severity="info" if needs_several else "warning",
        devices=ids(boards),
        title=f"{titles(boards)} take turns: each holds some of the layers, and waits while the "
        f"{'other works' if len(boards) == 2 else 'others work'}.",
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


def model_on_cpu(evidence: Evidence, program: Program) -> Iterator[Finding]:
    usable = list(evidence.hardware.visible(program).values())
    if not usable:
        return
    if (
        evidence.job.crashed is program
        and program.raised
        and crashed_with(evidence, "found one of them on device: cpu")
    ):
        yield Finding(
            id="model-on-cpu",
            severity="critical",
            devices=ids(usable),
            title="DataParallel was called while the model was still on the CPU.",
            evidence=["DataParallel copies the model from its first GPU, and does not move it there itself."],
            fix="Move the model before the first call: `model = nn.DataParallel(model).cuda()`.",
            location=program.locate(program.raised.stack),
            explains_crash=True,
        )
        return
    # Only layers with weights count: transforms and metrics are modules too, and belong on the CPU.
    weighty = [call for call in program.calls if call.work and program.has_weights(call.site.module)]
    on_cpu = [call for call in weighty if call.site.device == CPU]
    samples = evidence.samples[program]
    lasting = max((call.count for call in on_cpu), default=0) >= _FEWEST_CALLS or (
        len(on_cpu) == len(weighty)
        and samples.seconds[samples.activity == Activity.FORWARD].sum() > _LONG_FORWARD_SECONDS
    )
    inferred = not weighty and set(program.work_by_device) == {CPU} and bool(program.events_of("step"))
    if not inferred and not (on_cpu and lasting and work_of(on_cpu) >= _SUBSTANTIAL_WORK * work_of(weighty)):
        return
    everything = len(on_cpu) == len(weighty)
    root = _root(program, on_cpu)
    layers = words.listing(f"`{program.label(call.site.module)}`" for call in on_cpu)
    name = "The model" if root == NONE else f"`{program.kind(root)}`"
    idle = [board for board in usable if not board.workers]
    fixes = {
        "trainer": "Remove `use_cpu=True` (or `no_cuda=True`) from the TrainingArguments.",
        "lightning": 'Pass `accelerator="gpu"` to Lightning\'s Trainer.',
        "accelerate": "Pass the model through `accelerator.prepare()`, and do not ask for `cpu=True`.",
        "plain": 'Move it with `model.to("cuda")`, and each batch with `batch = batch.to("cuda")`: a tensor\'s `.to()` '
        "returns a copy and changes nothing in place.",
    }
    seen = f"{words.count(count_of(on_cpu), 'observed call')} of {layers} had their weights and inputs on the CPU"
    share = "" if everything else f", about {words.percent(work_of(on_cpu) / work_of(weighty))} of the model work"
    yield Finding(
        id="model-on-cpu",
        severity="critical" if everything else "warning",
        devices=ids(idle if everything else evidence.hardware.used(program)),
        title=f"{name if everything else f'Part of the work, in {name},'} runs on the CPU, although {titles(usable)} "
        f"{'is' if len(usable) == 1 else 'are'} usable.",
        evidence=[
            "The optimizer's parameters are on the CPU." if inferred else f"{seen}{share}.",
            *what_was_seen(evidence, idle if everything else [], program),
        ],
        fix=fixes[framework_of(program) if everything else "plain"],
        location=_calling_line(program, on_cpu),
        modules=[program.path(root)] if root != NONE else [],
    )
