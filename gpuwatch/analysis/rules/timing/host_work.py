"""The GPU waits while the host is busy elsewhere: in the user's Python, a save, a compilation or the GC."""

import math
import re
from collections.abc import Iterator

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Rule
from gpuwatch.analysis.rules.helpers import quote_line
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.analysis.timing.pace import speedup_without
from gpuwatch.analysis.timing.phases import lasting_recompiles
from gpuwatch.recording.facts import Compile

_FAIR_SAVING_SHARE = 0.02


@Rule(causes.HOST_WORK, Family.TIMING)
def host_work(run: MeasuredRun) -> Findings:
    """Cause: metrics, logging, plotting or a CPU optimizer between steps.
    Proof: the GPU is idle while one of your own lines runs. Tensor operations count if their module is on the CPU, or
    if they are outside the model and their line takes at least 2 ms for each forward pass.
    Fix: do this work less often, on the GPU, or in another process.
    """
    if (stall := find_stall(run, causes.HOST_WORK)) is None:
        return
    process, samples, frame, facts = stall.process, stall.samples, stall.frame, stall.other_lines()
    location, line = stall.location, process.code.line_of(frame) if frame else ""
    if frame and stall.share_in(samples.after_long_call) > 0.5:
        location, line = _line_before(stall) or (location, line)
        facts.append("A long call held the GIL and delayed the next sample, so this is the line before that sample's.")
    if process.events.has_cpu_optimizer and stall.share_in(samples.activity == Activity.OPTIMIZER) > 0.5:
        what, fix = "stepping an optimizer on the CPU", "Keep the optimizer's parameters on the GPU if they fit."
    elif "empty_cache(" in line:
        what = "in `empty_cache()`"
        fix = "Take it out of the loop: it gives torch no more memory, and the next step must allocate it all again."
    else:
        what = f"running {words.code(line, 60)} on the host" if line else "running Python on the host"
        fix = (
            "Run it less often, do it on the GPU over whole tensors, or hand it to another process. "
            "If it fetches the next batch, let a DataLoader's workers do that ahead of the loop."
        )
    yield stall.finding(what, [*facts, *_caller_and_callee(stall)], fix, location)


def _caller_and_callee(stall: Stall) -> Iterator[str]:
    process, hot, stacks = stall.process, stall.frame, stall.samples.by_stack(stall.weights)
    frames = process.stacks.frames(max(stacks, key=stacks.__getitem__))
    callers = [each for each in frames if each.user and hot and each.place != hot.place]
    if callers:
        yield f"It is called from {quote_line(process, callers[-1])}."
    if frames and not frames[-1].user and (package := re.search(r"-packages[/\\](\w+)", frames[-1].file)):
        yield f"The time goes into `{package[1]}`, in `{frames[-1].function}`."


def _line_before(stall: Stall) -> tuple[Location, str] | None:
    """The statement before the sampled one. For the first statement of a function, it is the one before the call."""
    process = stall.process
    stacks = stall.samples.by_stack(stall.weights * stall.samples.after_long_call) or stall.samples.by_stack(
        stall.weights
    )
    for each in reversed(process.stacks.user_frames(max(stacks, key=stacks.__getitem__))):
        statement = None if each.entering else syntax.statement_at(process, each)
        if before := statement and syntax.statement_before(statement):
            return before.location, before.text.split("\n")[0]
    return None


@Rule(causes.CHECKPOINT_STALL, Family.TIMING)
def checkpoint_stall(run: MeasuredRun) -> Findings:
    """Cause: saving too often, in the loop or in a thread that holds the GIL.
    Proof: the GPU is idle during repeated saves, or during copies in a function that saves. The final save is ignored.
    Fix: save at the interval that would cost 2% of the time, or save asynchronously.
    """
    if (stall := find_stall(run, causes.CHECKPOINT_STALL)) is None:
        return
    process, samples = stall.process, stall.samples
    saves = len(samples.occasions(stall.weights))
    factor = math.ceil((speedup_without(stall.scope.share) - 1) / _FAIR_SAVING_SHARE)
    every = f"every {words.count(_two_digits(factor * stall.steps / saves), 'step')}"
    interval = every if stall.steps else f"{factor} times less often"
    setting = framework_of(process).save_setting
    less_often = f"Save about {interval}{setting}, which would cost {words.percent(_FAIR_SAVING_SHARE)}."
    if stall.share_in(samples.another_thread_saves) > 0.5:
        yield stall.finding(
            "while another thread saved a checkpoint and held the GIL",
            [],
            f"{less_often} Or save from another process: a thread shares the GIL with the training loop.",
            syntax.place(next(iter(syntax.calls_to(process, "save")), None)),
        )
        return
    each = words.duration(stall.weights.sum() / saves)
    yield stall.finding(
        "saving checkpoints",
        [f"{words.count(saves, 'save was', 'saves were')} seen, of about {each} each.", *stall.other_lines()],
        f"{less_often} Or write in the background with `torch.distributed.checkpoint.async_save`.",
    )


def _two_digits(number: float) -> float:
    return float(f"{number:.2g}")


@Rule(causes.RECOMPILING, Family.TIMING)
def recompiling(run: MeasuredRun) -> Findings:
    """Cause: torch.compile compiles the same code again and again, or records a CUDA graph for each new shape.
    Proof: the GPU is idle during three or more recompiles or recordings that do not stop early in the run. The finding
    quotes Dynamo's reason.
    Fix: use fixed shapes or `dynamic=True`, or pass a changing number as a tensor.
    """
    stall = find_stall(run, causes.RECOMPILING)
    if stall is None or not (recompiles := lasting_recompiles(stall.process, stall.samples.phases.steps)):
        return
    recordings = [each for each in recompiles if each.cuda_graph]
    if 2 * _seconds_in(recordings) > _seconds_in(recompiles):
        yield stall.finding(
            "while torch.compile recorded one CUDA graph after another",
            [f"It recorded {words.count(len(recordings), 'graph')}. Each new input shape needs one of its own."],
            "Pad the inputs to a few fixed shapes, or compile without CUDA graphs: "
            'leave `mode` out, or use `mode="max-autotune-no-cudagraphs"`.',
        )
        return
    recompiles = [each for each in recompiles if not each.cuda_graph]
    reason = re.sub(r"^[\d/]+: ", "", recompiles[-1].reason)
    if "size mismatch" in reason or "stride mismatch" in reason:
        fix = "Pad the inputs to a few fixed shapes, or compile with `dynamic=True`."
    else:
        fix = (
            "Keep the value in Dynamo's reason the same in every call: "
            "pass a changing number as a tensor, or move it out of the compiled code."
        )
    fact = f"It recompiled {words.times(len(recompiles))}. Dynamo's latest reason: {words.code(reason, 200)}."
    yield stall.finding("while torch.compile compiled the same code again", [fact], fix)


def _seconds_in(compiles: list[Compile]) -> float:
    return sum(each.end - each.start for each in compiles)


@Rule(causes.GC_PAUSE, Family.TIMING)
def gc_pause(run: MeasuredRun) -> Findings:
    """Cause: Python's garbage collector.
    Proof: the GPU is idle during garbage collection, on three or more occasions.
    Fix: remove `gc.collect()` from the loop, or call `gc.freeze()`.
    """
    if (stall := find_stall(run, causes.GC_PAUSE, occasions=3)) is None:
        return
    pauses = stall.process.tables["collections"]["seconds"]
    longest = words.duration(float(pauses.max()))
    fact = f"{words.count(len(pauses), 'collection')} took over 1 ms, the longest {longest}."
    if asked_at := _explicit_collection(stall):
        fix = f"Remove `gc.collect()` at {asked_at} from the loop, or run it rarely."
    else:
        fix = (
            "Call `gc.freeze()` once the data is loaded, so that the collector stops scanning it, "
            "or raise `gc.set_threshold`."
        )
    yield stall.finding("inside Python's garbage collector", [fact], fix, asked_at, at_the_line=bool(asked_at))


def _explicit_collection(stall: Stall) -> Location | None:
    if stall.frame and "collect(" in stall.frame.code:
        return stall.location
    location, line = _line_before(stall) or (None, "")
    return location if "gc.collect(" in line else None
