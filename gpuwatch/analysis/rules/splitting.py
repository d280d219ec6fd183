"""DataParallel is called, but shares out the batch, or the memory, badly."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.board import titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import (
    boards_at,
    crashed_with,
    data_parallels,
    free_boards,
    ids,
    what_was_seen,
    without_work,
)
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Argument, Split, Wrapper

_SMALLEST_GATHER = 4 << 20
_GRADIENT_AND_OPTIMIZER_COPIES = 3
_LOSS_COPIES = 5  # the loss keeps the outputs' softmax and their gradients too


def _splits(program: Program, wrapper: Wrapper) -> list[Split]:
    splits = program.log.by_id(Split).values()
    return sorted((each for each in splits if each.wrapper == wrapper.id and each.arguments), key=lambda s: -s.calls)


def _fewest_chunks(split: Split) -> int:
    return min(argument.chunks for argument in split.arguments)


def _is_uneven(split: Split) -> bool:
    return len({argument.chunks for argument in split.arguments}) > 1


def _ended_the_run(evidence: Evidence, program: Program, split: Split) -> bool:
    called_at = program.user_frame(split.stack)
    raised = program.raised if evidence.job.crashed is program else None
    in_replica = bool(raised and called_at in program.stack(raised.stack) and crashed_with(evidence, "in replica"))
    return split.calls == 1 and in_replica


def split_mismatch(evidence: Evidence, program: Program) -> Iterator[Finding]:
    for wrapper in data_parallels(program):
        uneven = [split for split in _splits(program, wrapper) if _is_uneven(split)]
        if not uneven:
            continue
        split, dim, devices = uneven[0], wrapper.dim, len(wrapper.device_ids)
        short = min(split.arguments, key=lambda argument: argument.chunks)
        cut = next((argument for argument in split.arguments if argument.chunks > split.replicas), None)
        # The first call of its kind, and the last call of all.
        crashed = evidence.job.crashed is program and split.calls == 1 and split.id == max(program.log.by_id(Split))
        facts = [
            f"`{each.name}` has shape {words.shape(each.shape)}: along dim {dim} it splits into "
            f"{words.count(each.chunks, 'chunk')}."
            for each in split.arguments[:6]
        ]
        effect = f"some replicas get no `{short.name}`"
        if cut:
            rows = cut.shape[dim]
            lost = f"{rows - split.replicas * math.ceil(rows / devices)} of the {rows} rows of `{cut.name}`"
            effect = f"{lost} {'are dropped' if crashed else 'silently vanish'}"
            facts.append(
                "DataParallel pairs the chunks up and drops the rest without an error, so only "
                f"{split.replicas} of {devices} replicas ran."
            )
        facts.append(
            f"This happened in {sum(each.calls for each in uneven):,} of {words.count(wrapper.calls, 'call')}."
        )
        idle = boards_at(evidence, program, wrapper.device_ids[split.replicas :])
        fix, changes = _how_to_split(program, wrapper, split.arguments, short)
        yield Finding(
            id="split-mismatch",
            severity="critical",
            devices=ids(idle),
            title=f"DataParallel splits along dim {dim}, where `{short.name}` has only "
            f"{words.count(short.shape[dim], 'row')}, so {effect}.",
            evidence=[*facts, *what_was_seen(evidence, without_work(idle), program)],
            fix=fix,
            location=program.locate(split.stack),
            diff=edits.diff(changes),
            modules=[program.path(wrapper.inner)],
            explains_crash=crashed,
            corrupts_training=bool(cut),
        )


def _how_to_split(
    program: Program, wrapper: Wrapper, arguments: list[Argument], short: Argument
) -> tuple[str, list[edits.Edit]]:
    dim, rows = wrapper.dim, max(arguments, key=lambda argument: argument.chunks).shape[wrapper.dim]
    container = re.sub(r"\[\d+\].*", "", short.name)
    sizes_inside = {each.shape[dim] for each in arguments if each.name.startswith(f"{container}[")}
    if container != short.name and len(sizes_inside) > 1:
        return (
            f"DataParallel splits each tensor inside `{container}`, and not the list. "
            "Pad them into one tensor with the batch first, or use DistributedDataParallel, which splits nothing."
        ), []
    if (axis := _batch_axis(arguments, dim)) is not None:
        construction = syntax.call_at(program, wrapper.stack, "DataParallel")
        return (
            f"Every argument has size {short.shape[axis]} along dim {axis}, so that is the batch: "
            f"build the wrapper{at(syntax.place(construction))} as `nn.DataParallel(model, dim={axis})`. "
            f"Outputs are then joined along dim {axis} too. Or transpose the arguments so that the batch is dim {dim}."
        ), edits.set_keywords(construction, {"dim": 3}, dim=axis)
    if rows in short.shape:
        axis = short.shape.index(rows)
        return (
            f"`{short.name}` has the batch's {rows} rows along dim={axis}, as an RNN's hidden state does. "
            f"Pass `{short.name}.transpose({dim}, {axis})`, and transpose it back inside forward()."
        ), []
    return (
        f"Give every tensor argument the batch's size along dim {dim}. If `{short.name}` is the same for all rows, "
        "expand it to that size, or keep it in the module with `register_buffer`."
    ), []


def _batch_axis(arguments: list[Argument], current: int) -> int | None:
    """An axis along which every argument has the same size."""
    for axis in range(min(len(argument.shape) for argument in arguments)):
        sizes = {argument.shape[axis] for argument in arguments}
        if axis != current and len(sizes) == 1 and min(sizes) > 1:
            return axis
    return None


def batch_too_small(evidence: Evidence, program: Program) -> Iterator[Finding]:
    for wrapper in data_parallels(program):
        splits, devices = _splits(program, wrapper), len(wrapper.device_ids)
        # Evaluation in small batches does not make the training's batch too small.
        splits = [split for split in splits if split.training] or splits
        short = [split for split in splits if _fewest_chunks(split) < devices and not _is_uneven(split)]
        fatal = [
            split for split in short if _ended_the_run(evidence, program, split) and crashed_with(evidence, "missing")
        ]
        short_calls, all_calls = sum(split.calls for split in short), sum(split.calls for split in splits)
        if not fatal and short_calls <= all_calls / 2:
            continue
        split = (fatal or short)[0]
        argument, chunks = split.arguments[0], _fewest_chunks(split)
        rows, idle = argument.shape[wrapper.dim], boards_at(evidence, program, wrapper.device_ids[chunks:])
        per_chunk = math.ceil(rows / devices)
        facts = [
            (
                f"`{argument.name}` has shape {words.shape(argument.shape)}. Along dim {wrapper.dim} that makes "
                f"{words.count(chunks, 'chunk')} of up to {words.count(per_chunk, 'row')}, and a GPU with no chunk "
                "gets no work."
            ),
            f"{short_calls:,} of {words.count(all_calls, 'call')} had too few chunks.",
            *what_was_seen(evidence, without_work(idle), program),
        ]
        setting = "`per_device_train_batch_size`" if framework_of(program) == "trainer" else "the batch size"
        fix = f"Make {setting} a multiple of {devices}, such as {per_chunk * devices}."
        if rows == 1 and len(argument.shape) > 2:
            fix += " If the batch lies along another axis, name it with `dim=`."
        if fatal:
            facts.append("Keyword arguments are copied to every GPU, so a replica was called with them and no batch.")
            fix += " Drop a short last batch with `drop_last=True`."
        yield Finding(
            id="batch-too-small",
            severity="critical",
            devices=ids(idle),
            title=f"A batch of {words.count(rows, 'row')} fills only {chunks} of DataParallel's {devices} GPUs.",
            evidence=facts,
            fix=fix,
            location=program.locate(split.stack),
            modules=[program.path(wrapper.inner)],
            explains_crash=bool(fatal),
        )


def device_excluded(evidence: Evidence, program: Program) -> Iterator[Finding]:
    wrappers = [wrapper for wrapper in data_parallels(program) if wrapper.calls]
    named = boards_at(evidence, program, {index for each in data_parallels(program) for index in each.device_ids})
    # Tensors that the program keeps on a GPU are a use of it too.
    left_out = [
        board for board in free_boards(evidence, program) if board not in named and not board.tensor_peak(program)
    ]
    if not wrappers or not left_out or program.world > 1:
        return
    wrapper = max(wrappers, key=lambda each: each.calls)
    construction = syntax.call_at(program, wrapper.stack, "DataParallel", "data_parallel")
    wider = wrapper.device_ids + [board.seen_by[program] for board in left_out]
    everything = wider == list(evidence.hardware.visible(program))
    changes = edits.set_keywords(construction, {"device_ids": 1}, device_ids=None if everything else wider)
    widen = "Drop `device_ids`, which defaults to every visible GPU" if everything else f"Use `device_ids={wider}`"
    yield Finding(
        id="device-excluded",
        severity="warning",
        devices=ids(left_out),
        title=f"DataParallel has `device_ids={wrapper.device_ids}`, which leaves out {titles(left_out)}.",
        evidence=[
            f"{words.count(len(evidence.hardware.visible(program)), 'GPU is', 'GPUs are')} visible, and nothing else "
            f"was seen using {titles(left_out)}.",
            *what_was_seen(evidence, left_out, program),
        ],
        fix=f"{widen}. If the others are not yours to use, hide them with `CUDA_VISIBLE_DEVICES`.",
        location=program.locate(wrapper.stack) or syntax.place(construction) or program.locate(wrapper.call_stack),
        diff=None if wrapper.module == NONE else edits.diff(changes),
        modules=[program.path(wrapper.inner)],
    )


def gather_imbalance(evidence: Evidence, program: Program) -> Iterator[Finding]:
    for wrapper in data_parallels(program):
        boards = [board for board in boards_at(evidence, program, wrapper.device_ids) if board.workers]
        output = next(iter(boards_at(evidence, program, [wrapper.output_device])), None)
        if wrapper.gathered_bytes < _SMALLEST_GATHER or output not in boards or len(boards) < 2:
            continue
        peak = output.tensor_peak(program)
        others = max(board.tensor_peak(program) for board in boards if board is not output)
        parameters = wrapper.parameter_bytes
        explained_otherwise = _GRADIENT_AND_OPTIMIZER_COPIES * parameters
        surplus = peak - others
        gathered = wrapper.gathered_bytes
        if surplus < others / 3 or gathered * _LOSS_COPIES < surplus or 2 * gathered < explained_otherwise:
            continue
        kind = program.kind(wrapper.inner)
        yield Finding(
            id="gather-imbalance",
            severity="warning",
            devices=[output.id],
            title=f"{output.title} holds {peak / max(others, 1):.1f} times the memory of the others, because "
            f"DataParallel gathers {words.size(gathered)} of outputs there.",
            evidence=[
                f"`{kind}` returns a tensor of shape {words.shape(wrapper.gathered_shape)} for the whole batch. "
                f"The loss on it, and its gradient, are then computed on {output.title} alone.",
                f"Tensors peaked at {words.size(peak)} on {output.title} and at {words.size(others)} on any other GPU, "
                f"so {output.title} limits the batch size.",
                f"The parameters are {words.size(parameters)}: "
                "too little for gradients or optimizer state to explain it.",
            ],
            fix=f"Compute the loss inside `{kind}.forward()` and return only that, then take `.mean()` of the result.",
            location=program.locate(wrapper.call_stack),
            modules=[program.path(wrapper.inner)],
            explains_crash=crashed_with(evidence, "out of memory"),
        )
