"""The model itself, and not a wrapper, is on too few devices, or on the wrong ones."""

import re

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.gpus.gpu import titles
from gpuwatch.analysis.rules import Call, Family, Finding, Findings, MeasuredRun, Process, UnusedGpuRule, thresholds
from gpuwatch.analysis.rules.helpers import count_of, gpus_at, heaviest, ids, what_was_seen, work_of
from gpuwatch.analysis.rules.registry import Order
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import PLAIN, framework_of, how_to_use_gpus, settings_call
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import CPU, NONE, CudaContext, ExplicitDevice, Frame

_MORE_EXACT = (
    *("wrapper-bypassed", "wrapper-discarded", "wrapper-unused", "unregistered-tensor", "replica-uses-original"),
    *("split-mismatch", "batch-too-small", "device-excluded", "devices-take-turns", "single-rank", "mask-too-late"),
)
_NUMBERED = r"cuda:\d|\.(cuda|to)\(\d"


def _calling_line(process: Process, calls: list[Call]) -> Location | None:
    call, steps = heaviest(calls), process.events.of("step")
    return process.stacks.locate(call.site.stack if call else steps[0].series.stack if steps else NONE)


def _root(process: Process, calls: list[Call]) -> int:
    call = heaviest(calls)
    return process.modules.lineage(call.site.module)[0].id if call else NONE


def _model_name(process: Process, root: int) -> str:
    return "The model" if root == NONE else f"`{process.modules.kind(root)}`"


def chosen_index(process: Process) -> Frame | None:
    """A line that ran and named a GPU by its number."""
    if choice := process.facts.last(ExplicitDevice):
        return process.stacks.user_frame(choice.stack)
    first_uses = filter(None, (process.stacks.user_frame(context.stack) for context in process.facts.all(CudaContext)))
    return next((frame for frame in first_uses if re.search(_NUMBERED, process.code.line_of(frame))), None)


@UnusedGpuRule("not-parallelized", Family.PLACEMENT, title_names_gpus=True, gives_way_to=_MORE_EXACT, order=Order.LAST)
def not_parallelized(run: MeasuredRun, process: Process) -> Findings:
    """Cause: nothing in the script uses the other GPUs.
    Proof: at least 80% of the work ran on one GPU outside any wrapper, while others were visible and free. It is `info`
    if the script named a device index or other programs hold those GPUs. It is listed after the timing findings.
    Fix: use DDP, or the framework's own setting.
    """
    work = {device: amount for device, amount in process.calls.work_by_device.items() if device >= 0}
    if not work or process.world > 1:
        return
    device = max(work, key=work.__getitem__)
    calls = [call for call in process.calls if call.site.device == device and call.site.wrapper == NONE]
    unwrapped_work = work_of(calls) if work_of(process.calls) else work[device]
    used = gpus_at(run, process, [device])
    # A GPU that runs only a small wrapped part of the model does not count as used.
    in_use = {call.site.device for call in process.calls if call.work and call.site.wrapper == NONE} | {device}
    visible = run.inventory.visible(process)
    others = [gpu for index, gpu in visible.items() if index not in in_use and gpu.processes in ([], [process])]
    others = [gpu for gpu in others if not gpu.processes or work_of(process.calls)]
    if not used or not others or unwrapped_work < thresholds.NEARLY_ALL_WORK * sum(work.values()):
        return
    free = [gpu for gpu in others if not gpu.others]
    choice = chosen_index(process)
    on_purpose = bool(choice or device or _names_an_index(process))
    facts = what_was_seen(run, free or others, process)
    if process.calls.some_compiled:
        facts.append("Inside compiled code, placement is inferred from the devices of the parameters.")
    if not free:
        facts.append(f"Other programs hold {titles(others)}.")
    elif on_purpose:
        facts.append(
            f"The script chose {used[0].title}{at(process.code.location_of(choice))}, so this may be as intended."
        )
    partly_used = any(gpu.processes for gpu in others)
    asked = "only a small wrapped part uses" if partly_used else "nothing in the script asks for"
    settings = settings_call(process) if framework_of(process).gpu_count_setting else None
    root, gpus = _root(process, calls), len(free or others) + 1
    yield Finding(
        severity="warning" if free and not on_purpose else "info",
        devices=ids(free),
        title=f"{_model_name(process, root)} runs on {used[0].title} alone, and {asked} {titles(free or others)}.",
        evidence=facts,
        fix=how_to_use_gpus(process, gpus),
        measurements={"free_gpus": len(free), "share_on_one_gpu": unwrapped_work / sum(work.values())},
        location=syntax.place(settings) or _calling_line(process, calls),
        diff=edits.diff(edits.set_keywords(settings, None, **{framework_of(process).gpu_count_setting: gpus})),
        modules=[process.modules.path(root)] if root != NONE else [],
    )


def _names_an_index(process: Process) -> bool:
    """Searches the command line. For a model that was moved before `watch()` began, it also searches the source."""
    placed_earlier = any(context.stack == NONE for context in process.facts.all(CudaContext))
    texts = [*process.info.command, *(process.code.texts.values() if placed_earlier else ())]
    return any(re.search(_NUMBERED, text) for text in texts)


@UnusedGpuRule("model-on-cpu", Family.PLACEMENT, title_names_gpus=True, gives_way_to=("cuda-unavailable",))
def model_on_cpu(run: MeasuredRun, process: Process) -> Findings:
    """Cause: the model, or a large part of it, was never moved to a GPU.
    Proof: layers with weights repeatedly did at least a quarter of their work on the CPU, while a GPU was usable.
    Fix: call `.to("cuda")`.
    """
    usable = list(run.inventory.visible(process).values())
    if not usable:
        return
    raised = process.raised if run.job.crashed is process else None
    if raised and "found one of them on device: cpu" in raised.message:
        yield Finding(
            severity="critical",
            devices=ids(usable),
            title="DataParallel was called while the model was still on the CPU.",
            evidence=["DataParallel copies the model from its first GPU, and does not move it there itself."],
            fix="Move the model before the first call: `model = nn.DataParallel(model).cuda()`.",
            location=process.stacks.locate(raised.stack),
            explains_crash=True,
        )
        return
    # Only layers with weights count: transforms and metrics are modules too, and belong on the CPU.
    with_weights = [call for call in process.calls if call.work and process.modules.has_weights(call.site.module)]
    on_cpu = [call for call in with_weights if call.site.device == CPU]
    samples = run.samples[process]
    lasting = max((call.count for call in on_cpu), default=0) >= thresholds.FEWEST_CPU_CALLS or (
        len(on_cpu) == len(with_weights)
        and samples.seconds[samples.activity == Activity.FORWARD].sum() > thresholds.LONG_CPU_FORWARD_SECONDS
    )
    inferred = not with_weights and set(process.calls.work_by_device) == {CPU} and bool(process.events.of("step"))
    if not inferred and not (on_cpu and lasting and work_of(on_cpu) >= thresholds.MUCH_WORK * work_of(with_weights)):
        return
    everything = len(on_cpu) == len(with_weights)
    root = _root(process, on_cpu)
    layers = words.listing(f"`{process.modules.label(call.site.module)}`" for call in on_cpu)
    name = _model_name(process, root)
    idle = [gpu for gpu in usable if not gpu.processes]
    seen = f"{words.count(count_of(on_cpu), 'observed call')} of {layers} had their weights and inputs on the CPU"
    share = "" if everything else f", about {words.percent(work_of(on_cpu) / work_of(with_weights))} of the model work"
    yield Finding(
        severity="critical" if everything else "warning",
        devices=ids(idle if everything else run.inventory.used(process)),
        title=f"{name if everything else f'Part of the work, in {name},'} runs on the CPU, although {titles(usable)} "
        f"{words.agreeing(len(usable), 'is', 'are')} usable.",
        evidence=[
            "The optimizer's parameters are on the CPU." if inferred else f"{seen}{share}.",
            *what_was_seen(run, idle if everything else [], process),
        ],
        fix=(framework_of(process) if everything else PLAIN).move_to_gpu,
        measurements={"calls_on_cpu": count_of(on_cpu)},
        location=_calling_line(process, on_cpu),
        modules=[process.modules.path(root)] if root != NONE else [],
    )
