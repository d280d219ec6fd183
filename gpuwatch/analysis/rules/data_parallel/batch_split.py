"""DataParallel is called, but it divides the batch or the memory badly between the GPUs."""

import math
import re

from gpuwatch.analysis import words
from gpuwatch.analysis.gpus.gpu import titles
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule, UnusedGpuRule, thresholds
from gpuwatch.analysis.rules.helpers import (
    crashed_with,
    data_parallels,
    free_gpus,
    gpus_at,
    ids,
    what_was_seen,
    without_work,
)
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Argument, Split, Wrapper

_GRADIENT_AND_OPTIMIZER_COPIES = 3
_LOSS_COPIES = 5  # the loss keeps the outputs' softmax and their gradients too


def _splits(process: Process, wrapper: Wrapper) -> list[Split]:
    splits = process.facts.by_id(Split).values()
    return sorted((each for each in splits if each.wrapper == wrapper.id and each.arguments), key=lambda s: -s.calls)


def _fewest_chunks(split: Split) -> int:
    return min(argument.chunks for argument in split.arguments)


def _is_uneven(split: Split) -> bool:
    return len({argument.chunks for argument in split.arguments}) > 1


def _ended_the_run(run: MeasuredRun, process: Process, split: Split) -> bool:
    called_at = process.stacks.user_frame(split.stack)
    raised = process.raised if run.job.crashed is process else None
    in_replica = bool(raised and called_at in process.stacks.frames(raised.stack) and crashed_with(run, "in replica"))
    return split.calls == 1 and in_replica


@UnusedGpuRule("split-mismatch", Family.DATA_PARALLEL)
def split_mismatch(run: MeasuredRun, process: Process) -> Findings:
    """Cause: the arguments split into different numbers of chunks, and DataParallel drops the extra chunks. **Part of
    the batch is lost without an error.**
    Proof: gpuwatch checks the shapes of all tensor arguments, including nested ones, at every call.
    Fix: pass `dim=` with the batch axis that the arguments share. (diff)
    """
    for wrapper in data_parallels(process):
        uneven = [split for split in _splits(process, wrapper) if _is_uneven(split)]
        if not uneven:
            continue
        split, dim, devices = uneven[0], wrapper.dim, len(wrapper.device_ids)
        short = min(split.arguments, key=lambda argument: argument.chunks)
        truncated = next((argument for argument in split.arguments if argument.chunks > split.replicas), None)
        # The crash is explained if this was both the first call with these shapes and the last call of the run.
        crashed = run.job.crashed is process and split.calls == 1 and split.id == max(process.facts.by_id(Split))
        facts = [
            f"`{each.name}` has shape {words.shape(each.shape)}: along dim {dim} it splits into "
            f"{words.count(each.chunks, 'chunk')}."
            for each in split.arguments[:6]
        ]
        effect = f"some replicas get no `{short.name}`"
        if truncated:
            rows = truncated.shape[dim]
            lost = f"{rows - split.replicas * math.ceil(rows / devices)} of the {rows} rows of `{truncated.name}`"
            effect = f"{lost} {'are dropped' if crashed else 'are silently dropped'}"
            facts.append(
                "DataParallel pairs the chunks up and drops the rest without an error, so only "
                f"{split.replicas} of {devices} replicas ran."
            )
        facts.append(
            f"This happened in {sum(each.calls for each in uneven):,} of {words.count(wrapper.calls, 'call')}."
        )
        idle = gpus_at(run, process, wrapper.device_ids[split.replicas :])
        fix, changes = _how_to_split(process, wrapper, split.arguments, short)
        yield Finding(
            severity="critical",
            devices=ids(idle),
            title=f"DataParallel splits along dim {dim}, where `{short.name}` has only "
            f"{words.count(short.shape[dim], 'row')}, so {effect}.",
            evidence=[*facts, *what_was_seen(run, without_work(idle), process)],
            fix=fix,
            measurements={"replicas": split.replicas, "gpus": devices, "calls": sum(each.calls for each in uneven)},
            location=process.stacks.locate(split.stack),
            diff=edits.diff(changes),
            modules=[process.modules.path(wrapper.inner)],
            explains_crash=crashed,
            corrupts_training=bool(truncated),
        )


def _how_to_split(
    process: Process, wrapper: Wrapper, arguments: list[Argument], short: Argument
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
        construction = syntax.call_at(process, wrapper.stack, "DataParallel")
        return (
            f"Every argument has size {short.shape[axis]} along dim {axis}, so that is the batch: "
            f"build the wrapper{at(syntax.place(construction))} as `nn.DataParallel(model, dim={axis})`. "
            f"Outputs are then joined along dim {axis} too. Or transpose the arguments so that the batch is dim {dim}."
        ), edits.set_keywords(construction, {"dim": 3}, dim=axis)
    if rows in short.shape:
        axis = short.shape.index(rows)
        return (
            f"`{short.name}` has the batch's {rows} samples along dim={axis}, as an RNN's hidden state does. "
            f"Pass `{short.name}.transpose({dim}, {axis})`, and transpose it back inside forward()."
        ), []
    return (
        f"Give every tensor argument the batch's size along dim {dim}. If `{short.name}` is the same for all samples, "
        "expand it to that size, or keep it in the module with `register_buffer`."
    ), []


def _batch_axis(arguments: list[Argument], current: int) -> int | None:
    """An axis along which every argument has the same size."""
    for axis in range(min(len(argument.shape) for argument in arguments)):
        sizes = {argument.shape[axis] for argument in arguments}
        if axis != current and len(sizes) == 1 and min(sizes) > 1:
            return axis
    return None


@UnusedGpuRule("batch-too-small", Family.DATA_PARALLEL, gives_way_to=("split-mismatch",))
def batch_too_small(run: MeasuredRun, process: Process) -> Findings:
    """Cause: the batch splits into fewer chunks than there are GPUs, such as 1 sample on 2 GPUs or 9 samples on 4.
    Proof: this happened in more than half of the training calls, or in a call that crashed.
    Fix: make the batch size a multiple of the number of GPUs.
    """
    for wrapper in data_parallels(process):
        splits, devices = _splits(process, wrapper), len(wrapper.device_ids)
        # Evaluation in small batches does not make the training's batch too small.
        splits = [split for split in splits if split.training] or splits
        short = [split for split in splits if _fewest_chunks(split) < devices and not _is_uneven(split)]
        fatal = [split for split in short if _ended_the_run(run, process, split) and crashed_with(run, "missing")]
        short_calls, all_calls = sum(split.calls for split in short), sum(split.calls for split in splits)
        if not fatal and short_calls <= all_calls / 2:
            continue
        split = (fatal or short)[0]
        argument, chunks = split.arguments[0], _fewest_chunks(split)
        rows, idle = argument.shape[wrapper.dim], gpus_at(run, process, wrapper.device_ids[chunks:])
        per_chunk = math.ceil(rows / devices)
        facts = [
            f"`{argument.name}` has shape {words.shape(argument.shape)}. Along dim {wrapper.dim} that makes "
            f"{words.count(chunks, 'chunk')} of up to {words.count(per_chunk, 'sample')}, and a GPU with no chunk "
            "gets no work.",
            f"{short_calls:,} of {words.count(all_calls, 'call')} had too few chunks.",
            *what_was_seen(run, without_work(idle), process),
        ]
        fix = f"Make {framework_of(process).batch_size} a multiple of {devices}, such as {per_chunk * devices}."
        if rows == 1 and len(argument.shape) > 2:
            fix += " If the batch is on another axis, pass that axis as `dim=`."
        if fatal:
            facts.append("Keyword arguments are copied to every GPU, so a replica was called with them and no batch.")
            fix += " Drop a short last batch with `drop_last=True`."
        yield Finding(
            severity="critical",
            devices=ids(idle),
            title=f"A batch of {words.count(rows, 'sample')} fills only {chunks} of DataParallel's {devices} GPUs.",
            evidence=facts,
            fix=fix,
            measurements={"rows": rows, "chunks": chunks, "gpus": devices, "calls": short_calls},
            location=process.stacks.locate(split.stack),
            modules=[process.modules.path(wrapper.inner)],
            explains_crash=bool(fatal),
        )


@UnusedGpuRule("device-excluded", Family.DATA_PARALLEL, title_names_gpus=True, gives_way_to=("mask-too-late",))
def device_excluded(run: MeasuredRun, process: Process) -> Findings:
    """Cause: `device_ids` leaves out GPUs that are visible, free and hold none of the program's tensors.
    Proof: those GPUs are not in any wrapper's `device_ids`, and nothing used them.
    Fix: remove `device_ids`, or hide the GPUs. (diff)
    """
    wrappers = [wrapper for wrapper in data_parallels(process) if wrapper.calls]
    named = gpus_at(run, process, {index for each in data_parallels(process) for index in each.device_ids})
    # Tensors that the program keeps on a GPU are a use of it too.
    left_out = [gpu for gpu in free_gpus(run, process) if gpu not in named and not gpu.tensor_peak(process)]
    if not wrappers or not left_out or process.world > 1:
        return
    wrapper = max(wrappers, key=lambda each: each.calls)
    construction = syntax.call_at(process, wrapper.stack, "DataParallel", "data_parallel")
    built_at = process.stacks.locate(wrapper.stack) or syntax.place(construction)
    wider = wrapper.device_ids + [gpu.seen_by[process] for gpu in left_out]
    everything = wider == list(run.inventory.visible(process))
    changes = edits.set_keywords(construction, {"device_ids": 1}, device_ids=None if everything else wider)
    widen = "Drop `device_ids`, which defaults to every visible GPU" if everything else f"Use `device_ids={wider}`"
    yield Finding(
        severity="warning",
        devices=ids(left_out),
        title=f"DataParallel has `device_ids={wrapper.device_ids}`, which leaves out {titles(left_out)}.",
        evidence=[
            f"{words.count(len(run.inventory.visible(process)), 'GPU is', 'GPUs are')} visible, and nothing else "
            f"was seen using {titles(left_out)}.",
            *what_was_seen(run, left_out, process),
        ],
        fix=f"{widen}. If the others are not yours to use, hide them with `CUDA_VISIBLE_DEVICES`.",
        measurements={"gpus_lost": len(left_out)},
        location=built_at or process.stacks.locate(wrapper.call_stack),
        diff=None if wrapper.module == NONE else edits.diff(changes),
        modules=[process.modules.path(wrapper.inner)],
    )


@Rule("gather-imbalance", Family.DATA_PARALLEL, each_process=True)
def gather_imbalance(run: MeasuredRun, process: Process) -> Findings:
    """Cause: DataParallel gathers large outputs on one GPU.
    Proof: that GPU's peak tensor memory is a third higher than the others'. The outputs are at least 4 MiB and a fifth
    of the difference, and gradients and optimizer state cannot explain it.
    Fix: compute the loss inside `forward()`.
    """
    for wrapper in data_parallels(process):
        gpus = [gpu for gpu in gpus_at(run, process, wrapper.device_ids) if gpu.processes]
        output = next(iter(gpus_at(run, process, [wrapper.output_device])), None)
        if wrapper.gathered_bytes < thresholds.SMALLEST_GATHERED_BYTES or output not in gpus or len(gpus) < 2:
            continue
        peak = output.tensor_peak(process)
        others = max(gpu.tensor_peak(process) for gpu in gpus if gpu is not output)
        parameters = wrapper.parameter_bytes
        explained_otherwise = _GRADIENT_AND_OPTIMIZER_COPIES * parameters
        surplus = peak - others
        gathered = wrapper.gathered_bytes
        if surplus < others / 3 or gathered * _LOSS_COPIES < surplus or 2 * gathered < explained_otherwise:
            continue
        kind = process.modules.kind(wrapper.inner)
        yield Finding(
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
            measurements={"gathered_bytes": gathered, "peak_bytes": peak, "other_gpus_peak_bytes": others},
            location=process.stacks.locate(wrapper.call_stack),
            modules=[process.modules.path(wrapper.inner)],
            explains_crash=crashed_with(run, "out of memory"),
        )
