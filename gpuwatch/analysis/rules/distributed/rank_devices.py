"""The ranks of a job are on the wrong GPUs, or there are too few of them."""

import ast

from gpuwatch.analysis import words
from gpuwatch.analysis.rules import Family, Finding, Findings, Gpu, MeasuredRun, Process, Rule, UnusedGpuRule, titles
from gpuwatch.analysis.rules.helpers import crashed_with, free_gpus, ids, quote_line, ranks_named, what_was_seen
from gpuwatch.analysis.rules.placement.model_device import chosen_index
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import framework_of, how_to_use_gpus, settings_call
from gpuwatch.analysis.words import at
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, CudaContext


def _select_device(process: Process, context: CudaContext | None) -> tuple[str, list[edits.Edit]]:
    """The call that gives a rank its own GPU, and the edit that puts it before the rank's first use of CUDA."""
    by_launcher = "LOCAL_RANK" in process.info.environment
    index = (
        'int(os.environ["LOCAL_RANK"])' if by_launcher else "torch.distributed.get_rank() % torch.cuda.device_count()"
    )
    line = f"torch.cuda.set_device({index})"
    frame = context and process.stacks.user_frame(context.stack)
    statement = frame and syntax.statement_at(process, frame)
    joined_first = bool(process.process_group and context and process.process_group.time < context.time)
    if not statement or isinstance(statement.node, ast.If) or not (by_launcher or joined_first):
        return line, []
    modules = ("os", "torch") if by_launcher else ("torch",)
    imports = [edit for module in modules for edit in edits.ensure_import(statement, module)]
    return line, [*imports, edits.insert_before(statement, line)]


@Rule(
    "ranks-share-gpu",
    Family.DISTRIBUTED,
    title_names_gpus=True,
    explains_unused_gpus=True,
    needs=sources.WHERE_MODULES_RAN,
    gives_way_to=("mask-too-late",),
)
def ranks_share_gpu(run: MeasuredRun) -> Findings:
    """Cause: no rank selects its own device.
    Proof: several ranks compute on the same GPU (by UUID) while a visible GPU of that host is free.
    Fix: call `torch.cuda.set_device` in each rank. (diff)
    """
    gpus = run.inventory.gpus
    sharing = {gpu: [p for p in gpu.processes if p.world > 1] for gpu in gpus}
    crowded = [gpu for gpu in gpus if len(sharing[gpu]) > 1 and len(run.inventory.used(sharing[gpu][-1])) == 1]
    empty = [gpu for gpu in gpus if gpu.free and gpu.host in {each.host for each in crowded}]
    if not empty:
        return
    gpu = next(each for each in crowded if each.host == empty[0].host)
    process = sharing[gpu][-1]
    context, fixed = gpu.context_of(process), chosen_index(process)
    location = process.stacks.locate(context.stack if context else NONE)
    line, changes = _select_device(process, context)
    if fixed:
        why = f"The script names the same device in every rank, at {quote_line(process, fixed)}."
        fix = f'Use each rank\'s own GPU in place of that one: after `{line}`, just write `"cuda"`.'
    else:
        why = '`.cuda()` and `"cuda"` mean the current device, which is cuda:0 in every process until it is set.'
        fix = f"In each rank, call `{line}` before anything touches CUDA."
    yield Finding(
        severity="critical",
        devices=ids(empty),
        title=f"{words.sentence(ranks_named(sharing[gpu]))} compute on {gpu.title}, while {titles(empty)} "
        f"{words.agreeing(len(empty), 'stays', 'stay')} empty.",
        evidence=[f"Rank {process.rank} first used {gpu.title}{at(location)}.", why, *what_was_seen(run, empty)],
        fix=fix,
        measurements={"ranks_on_one_gpu": len(sharing[gpu])},
        location=location or process.stacks.locate(next((each.stack for each in process.wrappers.values()), NONE)),
        diff=None if fixed else edits.diff(changes),
        explains_crash=crashed_with(run, "Duplicate GPU", "out of memory"),
    )


@Rule(
    "stray-context",
    Family.DISTRIBUTED,
    title_names_gpus=True,
    needs=sources.WHERE_MODULES_RAN,
    gives_way_to=("mask-too-late", "ranks-share-gpu"),
)
def stray_context(run: MeasuredRun) -> Findings:
    """Cause: a rank touches GPU 0 before it selects its own, or loads a checkpoint without `map_location`.
    Proof: the rank has a CUDA context on a GPU where it computes nothing. The finding names the line that created it.
    Fix: call `torch.cuda.set_device` first. (diff)
    """
    extra_contexts = [
        (process, gpu, context)
        for process in run.job.ranks.values()
        if (used := run.inventory.used(process))
        for gpu in run.inventory.visible(process).values()
        if gpu not in used and (context := gpu.context_of(process))
    ]
    if not extra_contexts:
        return
    process, gpu, context = extra_contexts[0]
    frame, gpus = process.stacks.user_frame(context.stack), list(dict.fromkeys(each[1] for each in extra_contexts))
    ranks = [each[0] for each in extra_contexts]
    line, changes = _select_device(process, context)
    text = process.code.line_of(frame) if frame else ""
    if "load(" in text:
        fix, changes = 'Load with `map_location="cpu"`: a checkpoint goes back to the GPU that it was saved from.', []
    else:
        fix = f"Call `{line}` before that line, and name no fixed GPU in it."
    own = titles(run.inventory.used(process))
    place = f" at {quote_line(process, frame)}" if frame else ""
    who = f"{words.sentence(ranks_named(ranks))} {words.agreeing(len(set(ranks)), 'holds', 'hold')}"
    yield Finding(
        severity="warning",
        devices=ids(gpus),
        title=f"{who} a CUDA context on {titles(gpus)} without computing there.",
        evidence=[f"Rank {process.rank} trains on {own}, but touched {gpu.title}{place}.", _cost(gpu, process)],
        fix=fix,
        measurements={"contexts": len(extra_contexts)},
        location=process.code.location_of(frame),
        diff=None if "cuda:" in text or "cuda(0" in text else edits.diff(changes),
    )


def _cost(gpu: Gpu, process: Process) -> str:
    entries = (each for _, processes in gpu.process_lists[-3:] for each in processes if each.pid == process.info.pid)
    if held := max((each.memory or 0 for each in entries), default=0):
        return f"It holds {words.size(held)} there."
    return "A context takes several hundred MiB for as long as its process lives."


@UnusedGpuRule("single-rank", Family.DISTRIBUTED, title_names_gpus=True, needs=sources.WHERE_MODULES_RAN)
def single_rank(run: MeasuredRun, process: Process) -> Findings:
    """Cause: a distributed script was started as one process.
    Proof: the world size is 1 while other GPUs are free.
    Fix: start the script with `torchrun` or `accelerate launch`.
    """
    framework, used, free = framework_of(process), run.inventory.used(process), free_gpus(run, process)
    group = process.process_group
    if process.world > 1 or len(used) != 1 or not free or not (group or framework.is_always_distributed):
        return
    location = syntax.place(settings_call(process)) or process.stacks.locate(group.stack if group else NONE)
    what = "The process group has" if group else "Accelerate runs with"
    yield Finding(
        severity="warning",
        devices=ids(free),
        title=f"{what} a world size of 1, so only {used[0].title} works and {titles(free)} "
        f"{words.agreeing(len(free), 'is', 'are')} free.",
        evidence=[
            "Distributed training takes one process for each GPU, and one was started.",
            *what_was_seen(run, free, process),
        ],
        fix=how_to_use_gpus(process, len(free) + 1),
        measurements={"gpus_lost": len(free)},
        location=location,
    )
