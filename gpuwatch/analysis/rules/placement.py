"""No wrapper is at fault: the model itself sits on too few devices, or on the wrong ones."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.board import titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of, how_to_use_gpus, settings_call
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.program import Call, Program
from gpuwatch.analysis.rules.common import (
    boards_at,
    count_of,
    heaviest,
    ids,
    what_was_seen,
    work_of,
)
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import CPU, NONE, Choice, Context, Frame

_MOST_WORK, _SUBSTANTIAL_WORK = 0.8, 0.25
_FEWEST_CALLS, _LONG_FORWARD_SECONDS = 3, 2.0
_HOW_TO_MOVE = {
    "trainer": "Remove `use_cpu=True` (or `no_cuda=True`) from the TrainingArguments.",
    "lightning": 'Pass `accelerator="gpu"` to Lightning\'s Trainer.',
    "accelerate": "Pass the model through `accelerator.prepare()`, and do not ask for `cpu=True`.",
    "plain": 'Move it with `model.to("cuda")`, and each batch with `batch = batch.to("cuda")`: '
    "a tensor's `.to()` returns a copy and changes nothing in place.",
}
_NUMBERED = r"cuda:\d|\.(cuda|to)\(\d"


def _calling_line(program: Program, calls: list[Call]) -> Location | None:
    call, steps = heaviest(calls), program.events_of("step")
    return program.locate(call.site.stack if call else steps[0].series.stack if steps else NONE)


def _root(program: Program, calls: list[Call]) -> int:
    call = heaviest(calls)
    return program.lineage(call.site.module)[0].id if call else NONE


def _model_name(program: Program, root: int) -> str:
    return "The model" if root == NONE else f"`{program.kind(root)}`"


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
    free = [board for board in others if not board.others]
    choice = chosen_index(program)
    on_purpose = bool(choice or device or _names_an_index(program))
    facts = what_was_seen(evidence, free or others, program)
    if program.compiles:
        facts.append("Inside compiled code, placement is inferred from the devices of the parameters.")
    if not free:
        facts.append(f"Other programs hold {titles(others)}.")
    elif on_purpose:
        facts.append(f"The script chose {used[0].title}{at(program.location_of(choice))}, so this may be as intended.")
    partly_used = any(board.workers for board in others)
    asked = "only a small wrapped part uses" if partly_used else "nothing in the script asks for"
    settings = settings_call(program) if framework_of(program) == "lightning" else None
    root, gpus = _root(program, calls), len(free or others) + 1
    yield Finding(
        id="not-parallelized",
        severity="warning" if free and not on_purpose else "info",
        devices=ids(free),
        title=f"{_model_name(program, root)} runs on {used[0].title} alone, and {asked} {titles(free or others)}.",
        evidence=facts,
        fix=how_to_use_gpus(program, gpus),
        location=syntax.place(settings) or _calling_line(program, calls),
        diff=edits.diff(edits.set_keywords(settings, devices=gpus)),
        modules=[program.path(root)] if root != NONE else [],
    )


def _names_an_index(program: Program) -> bool:
    """On the command line; or in the source, which is all there is of a model placed before the watch began."""
    placed_earlier = any(context.stack == NONE for context in program.log.all(Context))
    texts = [*program.process.command, *(program.sources.values() if placed_earlier else ())]
    return any(re.search(_NUMBERED, text) for text in texts)


def model_on_cpu(evidence: Evidence, program: Program) -> Iterator[Finding]:
    usable = list(evidence.hardware.visible(program).values())
    if not usable:
        return
    raised = program.raised if evidence.job.crashed is program else None
    if raised and "found one of them on device: cpu" in raised.message:
        yield Finding(
            id="model-on-cpu",
            severity="critical",
            devices=ids(usable),
            title="DataParallel was called while the model was still on the CPU.",
            evidence=["DataParallel copies the model from its first GPU, and does not move it there itself."],
            fix="Move the model before the first call: `model = nn.DataParallel(model).cuda()`.",
            location=program.locate(raised.stack),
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
    name = _model_name(program, root)
    idle = [board for board in usable if not board.workers]
    seen = f"{words.count(count_of(on_cpu), 'observed call')} of {layers} had their weights and inputs on the CPU"
    share = "" if everything else f", about {words.percent(work_of(on_cpu) / work_of(weighty))} of the model work"
    yield Finding(
        id="model-on-cpu",
        severity="critical" if everything else "warning",
        devices=ids(idle if everything else evidence.hardware.used(program)),
        title=f"{name if everything else f'Part of the work, in {name},'} runs on the CPU, although {titles(usable)} "
        f"{words.agreeing(len(usable), 'is', 'are')} usable.",
        evidence=[
            "The optimizer's parameters are on the CPU." if inferred else f"{seen}{share}.",
            *what_was_seen(evidence, idle if everything else [], program),
        ],
        fix=_HOW_TO_MOVE[framework_of(program) if everything else "plain"],
        location=_calling_line(program, on_cpu),
        modules=[program.path(root)] if root != NONE else [],
    )
