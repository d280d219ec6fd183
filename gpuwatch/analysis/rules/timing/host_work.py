"""The GPU waits while the host is busy elsewhere: in the user's Python, a save, a compilation or the GC."""

import itertools
import math
import re
from collections.abc import Iterator

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Rule
from gpuwatch.analysis.rules.helpers import quote_line
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.rules.timing.transfers import KEEP_ON_GPU, describe_transfer, largest_transfer
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.timing.activities import Activity, runs_the_loop
from gpuwatch.analysis.timing.pace import speedup_without
from gpuwatch.analysis.timing.phases import lasting_recompiles
from gpuwatch.recording.facts import Compile, Frame

_FAIR_SAVING_SHARE, _WORTH_NAMING = 0.02, 0.3


@Rule(causes.HOST_WORK, Family.TIMING)
def host_work(run: MeasuredRun) -> Findings:
    """Cause: metrics, logging, tokenizing, a hook, a simulator or a CPU optimizer, between steps or inside the model.
    Proof: the GPU is idle while a line runs that launches nothing on it. The finding says whether that line works on
    CPU tensors or calls a library. Where neither was seen, it gives only the line and its time.
    Fix: do this work less often, on the GPU, or in another process.
    """
    if (stall := find_stall(run, causes.HOST_WORK)) is None:
        return
    process, samples, frame, facts = stall.process, stall.samples, stall.frame, stall.other_lines()
    location, line = stall.location, process.code.line_of(frame) if frame else ""
    library = list(_library_that_takes_the_time(stall))
    if frame and stall.share_in(samples.after_long_call) > 0.5:
        location, line = _line_before(stall) or (location, line)
        facts.append("A long call held the GIL and delayed the next sample, so this is the line before that sample's.")
    if process.events.has_cpu_optimizer and stall.share_in(samples.activity == Activity.OPTIMIZER) > 0.5:
        what, fix = "stepping an optimizer on the CPU", "Keep the optimizer's parameters on the GPU if they fit."
    elif "empty_cache(" in line:
        what = "in `empty_cache()`"
        fix = "Take it out of the loop: it gives torch no more memory, and the next step must allocate it all again."
    elif thread := stall.other_thread():
        what, facts = "waiting for another thread", [thread[1], *facts]
        fix = "Give that thread less to do, or do not wait for it in each step. Python work needs a process of its own."
    else:
        what = f"running {words.code(line, 60)} on the host" if line else "running Python on the host"
        fix = (
            "Run it less often, do it on the GPU over whole tensors, or hand it to another process. "
            "If it fetches the next batch, let a DataLoader's workers do that ahead of the loop."
        )
        on_cpu = samples.where(stack for stack, each in samples.operands.items() if each.device == "cpu")
        if stall.share_in(on_cpu) > _WORTH_NAMING:
            facts.append(
                f"{words.percent(stall.share_in(on_cpu))} of this time went into tensors or arrays on the CPU."
            )
        elif samples.operands and not library:
            facts.append("No tensor operation explains this time. gpuwatch measured the line, but not why it is slow.")
        if (
            (copy := largest_transfer(stall))
            and copy.fact.to_host
            and stall.share_in(samples.activity == Activity.COPYING) > _WORTH_NAMING / 3
        ):
            facts.append(describe_transfer(stall, copy))
            fix = f"{KEEP_ON_GPU} Otherwise, run this less often."
    yield stall.finding(what, [*facts, *_caller(stall), *library], fix, location)


def _caller(stall: Stall) -> Iterator[str]:
    process, hot, stacks = stall.process, stall.frame, stall.samples.by_stack(stall.weights)
    frames = process.stacks.frames(max(stacks, key=stacks.__getitem__))
    callers = list(itertools.takewhile(lambda each: hot and each.place != hot.place, (f for f in frames if f.user)))
    if callers and hot and any(each.place == hot.place for each in frames):
        yield f"It is called from {quote_line(process, callers[-1])}."


def _library_that_takes_the_time(stall: Stall) -> Iterator[str]:
    libraries = stall.samples.rank_by(stall.weights, lambda stack: _library_called(stall.process.stacks.frames(stack)))
    if libraries and libraries[0][1] > _WORTH_NAMING * stall.weights.sum():
        (package, function), share = libraries[0][0], libraries[0][1] / stall.weights.sum()
        yield f"{words.percent(share)} of the time goes into `{package}`, in `{function}`."


def _library_called(frames: tuple[Frame, ...]) -> tuple[str, str] | None:
    """The package and the function that the user's code called, or that a framework called for it."""
    below = list(itertools.takewhile(lambda frame: not frame.user, reversed(frames)))[::-1]
    called = next((frame for frame in below if not runs_the_loop(module_of(frame))), below[-1] if below else None)
    return (module_of(called).partition(".")[0], called.function) if called else None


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


@Rule(causes.GIL_CONTENTION, Family.TIMING)
def gil_contention(run: MeasuredRun) -> Findings:
    """Cause: another thread runs Python and holds the GIL. The training thread needs it again after each torch call.
    Proof: the GPU is idle while another thread uses a core, the training thread uses little, and samples have to wait
    for the GIL. The finding gives that thread's line. This needs Linux.
    Fix: move that thread's work to another process.
    """
    if (stall := find_stall(run, causes.GIL_CONTENTION)) is None or (thread := stall.other_thread()) is None:
        return
    line, fact = thread
    fix = "Move that thread's work to another process, or do less of it. More threads cannot help: they share one GIL."
    facts = [fact, "The training thread gives up the GIL at each torch call, and then waits up to 5 ms to get it back."]
    if (awaited := stall.share_in(stall.samples.threads.awaited)) > _WORTH_NAMING:
        facts.append(f"For {words.percent(awaited)} of this time, the loop was waiting for that thread's result.")
        fix += " If it prepares batches, make it the dataset of a DataLoader with `num_workers`."
    location = stall.process.code.location_of(line)
    yield stall.finding(
        f"while another thread held the GIL{words.at(location)}", facts, fix, location, at_the_line=False
    )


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
    if stall.share_in(stall.samples.threads.saves) > 0.5:
        line, fact = stall.other_thread() or (None, "")
        yield stall.finding(
            "while another thread saved a checkpoint",
            [fact] if fact else [],
            f"{less_often} Or save from another process: a thread shares the GIL with the training loop.",
            process.code.location_of(line) or syntax.place(next(iter(syntax.calls_to(process, "save")), None)),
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
    for frame, _ in stall.samples.hot_lines(stall.weights)[:1]:  # it may be inside a dataset
        if "collect(" in frame.code:
            return stall.process.code.location_of(frame)
    location, line = _line_before(stall) or (None, "")
    return location if "gc.collect(" in line else None
