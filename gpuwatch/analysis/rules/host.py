"""The GPU waits while the host is busy elsewhere: in the user's Python, a save, the compiler or the collector."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from gpuwatch.analysis import syntax, words
from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.pace import speedup_without
from gpuwatch.analysis.phases import lasting_recompiles
from gpuwatch.analysis.rules.common import quote_line
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.recording.facts import Compile

_FAIR_SAVING_SHARE = 0.02
_SAVE_SETTINGS = {"trainer": " (`save_steps`)", "lightning": " (`ModelCheckpoint(every_n_train_steps=...)`)"}


def host_work(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "host-work")) is None:
        return
    program, samples, frame, facts = stall.program, stall.samples, stall.frame, stall.other_lines()
    location, line = stall.location, program.line_of(frame) if frame else ""
    if frame and stall.share_in(samples.just_after) > 0.5:
        location, line = _line_before(stall) or (location, line)
        facts.append(
            "The probe was kept out by a long call that holds the GIL, so the line is the one before where it woke."
        )
    if program.steps_on_cpu and stall.share_in(samples.activity == Activity.OPTIMIZER) > 0.5:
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
    program, hot, stacks = stall.program, stall.frame, stall.samples.by_stack(stall.weights)
    frames = program.stack(max(stacks, key=stacks.__getitem__))
    callers = [each for each in frames if each.user and hot and each.place != hot.place]
    if callers:
        yield f"It is called from {quote_line(program, callers[-1])}."
    if frames and not frames[-1].user and (package := re.search(r"-packages[/\\](\w+)", frames[-1].file)):
        yield f"The time goes into `{package[1]}`, in `{frames[-1].function}`."


def _line_before(stall: Stall) -> tuple[Location, str] | None:
    """If the probe woke in the first statement of a function, what held it up came before the call."""
    program = stall.program
    stacks = stall.samples.by_stack(stall.weights * stall.samples.just_after) or stall.samples.by_stack(stall.weights)
    for each in reversed(program.user_frames(max(stacks, key=stacks.__getitem__))):
        statement = None if each.entering else syntax.statement_at(program, each)
        if before := statement and syntax.statement_before(statement):
            return before.location, before.text.split("\n")[0]
    return None


def checkpoint_stall(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "checkpoint-stall")) is None:
        return
    program, samples = stall.program, stall.samples
    saves = len(samples.occasions(stall.weights))
    factor = math.ceil((speedup_without(stall.scope.share) - 1) / _FAIR_SAVING_SHARE)
    every = f"every {words.count(_two_digits(factor * stall.steps / saves), 'step')}"
    interval = every if stall.steps else f"{factor} times less often"
    setting = _SAVE_SETTINGS.get(framework_of(program), "")
    less_often = f"Save about {interval}{setting}, which would cost {words.percent(_FAIR_SAVING_SHARE)}."
    if stall.share_in(samples.another_thread_saves) > 0.5:
        yield stall.finding(
            "while another thread saved a checkpoint and held the GIL",
            [],
            f"{less_often} Or save from another process: a thread shares the GIL with the training loop.",
            syntax.place(next(iter(syntax.calls_to(program, "save")), None)),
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


def recompiling(evidence: Evidence) -> Iterator[Finding]:
    stall = find_stall(evidence, "recompiling")
    if stall is None or not (recompiles := lasting_recompiles(stall.program, stall.samples.phases.steps)):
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
            "Keep what that guard names the same from call to call: "
            "pass a changing number as a tensor, or move it out of the compiled code."
        )
    fact = f"It recompiled {words.times(len(recompiles))}. Dynamo's latest reason: {words.code(reason, 200)}."
    yield stall.finding("while torch.compile compiled the same code again", [fact], fix)


def _seconds_in(compiles: list[Compile]) -> float:
    return sum(each.end - each.start for each in compiles)


def gc_pause(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "gc-pause", occasions=3)) is None:
        return
    pauses = stall.program.log.tables["collections"]["seconds"]
    longest = words.duration(float(pauses.max()))
    fact = f"{words.count(len(pauses), 'collection')} took over 1 ms, the longest {longest}."
    if asked_at := _explicit_collection(stall):
        fix = f"Remove `gc.collect()` at {asked_at} from the loop, or run it rarely."
    else:
        fix = (
            "Call `gc.freeze()` once the data is loaded, so that the collector stops walking it, "
            "or raise `gc.set_threshold`."
        )
    yield stall.finding("inside Python's garbage collector", [fact], fix, asked_at, at_the_line=bool(asked_at))


def _explicit_collection(stall: Stall) -> Location | None:
    if stall.frame and "collect(" in stall.frame.code:
        return stall.location
    location, line = _line_before(stall) or (None, "")
    return location if "gc.collect(" in line else None
