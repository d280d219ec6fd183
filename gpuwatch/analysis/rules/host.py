"""The GPU waits while the host is busy elsewhere: in the user's Python, a save, the compiler or the collector."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import syntax, words
from gpuwatch.analysis.activities import Activity
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.phases import lasting_recompiles
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import CPU
from gpuwatch.recording.format import ANOTHER_THREAD_SAVES


def host_work(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "host-work")) is None:
        return
    program, samples, (frame, location, facts) = stall.program, stall.samples, stall.where()
    line = program.line_of(frame) if frame else ""
    if frame and stall.share_in(samples.just_after) > 0.5:
        location, line = _line_before(stall) or (location, line)
        facts.append(
            "The probe was kept out by a long call that holds the GIL, so the line is the one before where it woke."
        )
    stack = max(samples.by_stack(stall.weights).items(), key=lambda pair: pair[1])[0]
    frames, own = program.stack(stack), program.user_frames(stack)
    callers = [each for each in own if frame and (each.file, each.line) != (frame.file, frame.line)]
    if callers:
        facts.append(
            f"It is called from {program.location_of(callers[-1])}: {words.code(program.line_of(callers[-1]))}."
        )
    if frames and not frames[-1].user and (package := re.search(r"-packages[/\\](\w+)", frames[-1].file)):
        facts.append(f"The time goes into `{package[1]}`, in `{frames[-1].function}`.")
    on_cpu = any(steps.series.devices == [CPU] for steps in program.events_of("step"))
    if on_cpu and stall.share_in(samples.activity == Activity.OPTIMIZER) > 0.5:
        what, fix = "stepping an optimizer on the CPU", "Keep the optimizer's parameters on the GPU if they fit."
    else:
        what = f"running {words.code(line, 60)} on the host" if line else "running Python on the host"
        fix = (
            "Run it less often, do it on the GPU with tensor operations, or hand it to another process. If it fetches "
            "the next batch, let a DataLoader's workers do that ahead of the loop."
        )
    yield stall.finding(what, facts, stall.speedup, fix=fix, location=location)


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
    program, samples, (_, location, facts) = stall.program, stall.samples, stall.where()
    saves = len(samples.occasions(stall.weights))
    factor = int(np.ceil(stall.scope.share / (1 - min(stall.scope.share, 0.99)) / 0.02))
    interval = (
        f"every {words.count(factor * stall.steps / saves, 'step')}" if stall.steps else f"{factor} times less often"
    )
    setting = {"trainer": " (`save_steps`)", "lightning": " (`ModelCheckpoint(every_n_train_steps=...)`)"}
    fix = f"Save about {interval}{setting.get(framework_of(program), '')}, which would cost 2%."
    if stall.share_in((samples.table["flags"] & ANOTHER_THREAD_SAVES) > 0) > 0.5:
        calls = syntax.calls_to(program, "save")
        what, location = (
            "while another thread saved a checkpoint and held the GIL",
            calls[0].location if calls else location,
        )
        facts, fix = [], f"{fix} Or save from another process: a thread shares the GIL with the training loop."
    else:
        what = "saving checkpoints"
        facts.insert(
            0,
            (
                f"{words.count(saves, 'save was', 'saves were')} seen, of about "
                f"{words.duration(stall.weights.sum() / saves)} each."
            ),
        )
        fix += " Or write in the background with `torch.distributed.checkpoint.async_save`."
    yield stall.finding(what, facts, stall.speedup, fix=fix, location=location)


def recompiling(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "recompiling")) is None:
        return
    program, (_, location, _) = stall.program, stall.where()
    recompiles = lasting_recompiles(program, stall.samples.phases.steps)
    if not recompiles:
        return
    reason = re.sub(r"^[\d/]+: ", "", recompiles[-1].reason)
    shapes = "size mismatch" in reason or "stride mismatch" in reason
    yield stall.finding(
        "while torch.compile compiled the same code again",
        [f"It recompiled {words.times(len(recompiles))}. Dynamo's latest reason: {words.code(reason, 200)}."],
        stall.speedup,
        fix="Pad the inputs to a few fixed shapes, or compile with `dynamic=True`."
        if shapes
        else (
            "Keep what that guard names the same from call to call: pass a changing number as a tensor, or move it "
            "out of the compiled code."
        ),
        location=location,
    )


def gc_pause(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "gc-pause", occasions=3)) is None:
        return
    program, (frame, location, _) = stall.program, stall.where()
    pauses = program.log.tables["collections"]["seconds"]
    in_loop = bool(frame and "collect(" in frame.code)
    if frame and not in_loop and (before := _line_before(stall)) and "gc.collect(" in before[1]:
        in_loop, location = True, before[0]
    yield stall.finding(
        "inside Python's garbage collector",
        [
            (
                f"{words.count(len(pauses), 'collection')} took over 1 ms, the longest "
                f"{words.duration(float(pauses.max()))}."
            )
        ],
        stall.speedup,
        at_the_line=in_loop,
        fix=f"Remove `gc.collect()`{at(location)} from the loop, or run it rarely."
        if in_loop
        else (
            "Call `gc.freeze()` once the data is loaded, so that the collector stops walking it, or raise "
            "`gc.set_threshold`."
        ),
        location=location,
    )
