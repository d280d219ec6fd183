"""The GPU waits while the host does something other than load data."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.activities import Activity, calling_frame
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.ledger import launches_block
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.phases import lasting_recompiles
from gpuwatch.analysis.rules.common import at, heaviest
from gpuwatch.analysis.rules.loading import change_loader
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.recording.facts import CPU, Frame, Loader, Observation
from gpuwatch.recording.format import ANOTHER_THREAD_SAVES

_WORTH_LISTING = 0.15


def _where(stall: Stall) -> tuple[Frame | None, Location | None, list[str]]:
    """The hottest line, and a sentence for each other line that matters."""
    program, weights = stall.program, stall.weights
    lines = stall.samples.hot_lines(weights, lambda stack: calling_frame(program.stack(stack)))
    others = [
        (
            f"{words.percent(seconds / weights.sum())} of that was at {program.location_of(frame)}: "
            f"{words.code(program.line_of(frame))}."
        )
        for frame, seconds in lines[1:4]
        if seconds >= _WORTH_LISTING * weights.sum()
    ]
    frame = lines[0][0] if lines else None
    return frame, program.location_of(frame), others


def _doing(location: Location | None, what: str) -> str:
    return f"{at(location, 'at ')} {what}".strip()


def _share_of(stall: Stall, rows: np.ndarray) -> float:
    return float(stall.weights[rows].sum() / stall.weights.sum())


def host_work(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "host-work")) is None:
        return
    program, samples, (frame, location, facts) = stall.program, stall.samples, _where(stall)
    line = program.line_of(frame) if frame else ""
    if frame and _share_of(stall, samples.just_after) > 0.5:
        location, line = _line_before(stall, frame) or (location, line)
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
    if on_cpu and _share_of(stall, samples.activity == Activity.OPTIMIZER) > 0.5:
        what, fix = "stepping an optimizer on the CPU", "Keep the optimizer's parameters on the GPU if they fit."
    else:
        what = f"running {words.code(line, 60)} on the host" if line else "running Python on the host"
        fix = (
            "Run it less often than every step, do it on the GPU with tensor operations, or hand it to another process."
        )
    yield stall.finding(_doing(location, what), facts, stall.speedup, fix=fix, location=location)


def _line_before(stall: Stall, frame: Frame) -> tuple[Location, str] | None:
    """If the probe woke in the first statement of a function, what held it up came before the call."""
    program = stall.program
    stacks = stall.samples.by_stack(stall.weights * stall.samples.just_after)
    for each in reversed(program.user_frames(max(stacks, key=stacks.__getitem__))):
        statement = None if each.entering else syntax.statement_at(program, each)
        if before := statement and syntax.statement_before(statement):
            return before.location, before.text.split("\n")[0]
    return None


def host_sync(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "host-sync")) is None:
        return
    frame, location, facts = _where(stall)
    reading = f"{words.code(frame.code)} makes" if frame and frame.code else "Each read makes"
    yield stall.finding(
        _doing(location, "reading values back from the GPU one by one"),
        [f"{reading} the host wait for the GPU, which then has nothing queued until the next launch.", *facts],
        stall.speedup,
        fix="Do the arithmetic on the GPU, over whole tensors, and read one result: `x.sum().item()` in place of a "
        "loop of `.item()`. Keep running totals as tensors, and read them only when you log.",
        location=location,
    )


def slow_copy(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "slow-copy")) is None:
        return
    program, (frame, location, facts) = stall.program, _where(stall)
    changes: list[edits.Edit] = []
    if frame and re.search(r"\.cpu\(|[\"']cpu[\"']", frame.code):
        what = "copying from the GPU to the host"
        fix = "Copy less, or less often; or copy into a tensor made with `pin_memory=True`, with `non_blocking=True`."
    else:
        what = "copying from the host to the GPU"
        facts.insert(
            0, "A blocking copy from pageable memory is staged through the CPU, and nothing is queued meanwhile."
        )
        loader = next((each for each in program.log.by_id(Loader).values() if not each.pinned), None)
        where, changes = change_loader(program, loader, pin_memory=True) if loader else ("", [])
        pin = (
            f"Pass {where}"
            if loader
            else "Keep the source in pinned memory (`pin_memory=True`, or `.pin_memory()` once)"
        )
        fix = f"{pin}, and copy with `non_blocking=True`. Sending a smaller dtype and converting on the GPU helps too."
        copies = syntax.calls_to(program, "to", "cuda") if frame and changes else []
        for copy in (each for each in copies if frame and (each.file, each.node.lineno) == (frame.file, frame.line)):
            changes += edits.set_keywords(copy, non_blocking=True) or [
                edits.replace(copy, f"{copy.text[:-1]}non_blocking=True)")
            ] * (not copy.node.keywords)
    yield stall.finding(
        _doing(location, what), facts, stall.speedup, fix=fix, location=location, diff=edits.diff(changes)
    )


def checkpoint_stall(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "checkpoint-stall")) is None:
        return
    program, samples, (_, location, facts) = stall.program, stall.samples, _where(stall)
    saves = len(samples.occasions(stall.weights))
    factor = int(np.ceil(stall.scope.share / (1 - min(stall.scope.share, 0.99)) / 0.02))
    interval = (
        f"every {words.count(factor * stall.steps / saves, 'step')}" if stall.steps else f"{factor} times less often"
    )
    setting = {"trainer": " (`save_steps`)", "lightning": " (`ModelCheckpoint(every_n_train_steps=...)`)"}
    fix = f"Save about {interval}{setting.get(framework_of(program), '')}, which would cost 2%."
    if _share_of(stall, samples.table["flags"] & ANOTHER_THREAD_SAVES > 0) > 0.5:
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
    yield stall.finding(_doing(location, what), facts, stall.speedup, fix=fix, location=location)


def launch_bound(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "launch-bound")) is None:
        return
    program, samples = stall.program, stall.samples
    call, observation = heaviest(program.calls), program.log.last(Observation)
    location = (call and program.locate(call.site.stack)) or _where(stall)[1]
    parts = [
        (a, _share_of(stall, samples.activity == a))
        for a in (Activity.FORWARD, Activity.BACKWARD, Activity.OPTIMIZER, Activity.FRAMEWORK)
    ]
    facts = [
        (
            "The GPU finishes each kernel before the host has launched the next: "
            f"{words.listing(f'{words.percent(share)} in {a.label}' for a, share in parts if share >= 0.01)}."
        )
    ]
    modules = [module for module, _ in samples.hot_modules(stall.weights)]
    if modules:
        kinds = words.listing((f"`{program.kind(module)}`" for module in modules), 3)
        facts.append(
            f"In forward, the host was mostly in {kinds} modules, first "
            f"{words.listing(f'`{program.label(m)}`' for m in modules[:3])}."
        )
    if call and call.site.shape:
        facts.append(f"The model's input has shape {words.shape(call.site.shape)}.")
    room = max(int(1 / max(stall.account.shares["busy"], 0.05)), 2)
    compiling = {"trainer": "`torch_compile=True`"}.get(
        framework_of(program), '`torch.compile(model, mode="reduce-overhead")`'
    )
    fewer = (
        'Use `mode="reduce-overhead"` and remove graph breaks'
        if observation and observation.compiled
        else f"Launch fewer kernels with {compiling}"
    )
    fused = " A `fused=True` optimizer helps too." * (dict(parts)[Activity.OPTIMIZER] > _WORTH_LISTING)
    yield stall.finding(
        "because Python cannot launch the model's small kernels as fast as they finish",
        facts,
        stall.speedup,
        fix=f"Raise the batch size: up to about {room} times as large should take little longer a step. Or: "
        f"{fewer[0].lower()}{fewer[1:]}.{fused}",
        location=location,
        modules=[program.path(module) for module in modules[:5]],
        speedup_is_ceiling=True,
    )


def recompiling(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "recompiling")) is None:
        return
    program, (_, location, _) = stall.program, _where(stall)
    recompiles = lasting_recompiles(program, stall.samples.phases.steps)
    if not recompiles:
        return
    reason = re.sub(r"^[\d/]+: ", "", recompiles[-1].reason)
    shapes = "size mismatch" in reason or "stride mismatch" in reason
    yield stall.finding(
        _doing(location, "while torch.compile compiled the same code again"),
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
    program, (frame, location, _) = stall.program, _where(stall)
    pauses = program.log.tables["collections"]["seconds"]
    asked_for = [each for each in syntax.calls_to(program, "collect") if each.text.startswith(("gc.", "collect"))]
    in_loop = [each for each in asked_for if each.enclosing(ast.For, ast.While, ast.FunctionDef)]
    if in_loop:
        location = next(
            (each.location for each in in_loop if frame and each.node.lineno == frame.line), in_loop[0].location
        )
    yield stall.finding(
        "inside Python's garbage collector",
        [
            (
                f"{words.count(len(pauses), 'collection')} took over 1 ms, the longest "
                f"{words.duration(float(pauses.max()))}."
            )
        ],
        stall.speedup,
        fix=f"Remove `gc.collect()`{at(location)} from the loop, or run it rarely."
        if in_loop
        else (
            "Call `gc.freeze()` once the data is loaded, so that the collector stops walking it, or raise "
            "`gc.set_threshold`."
        ),
        location=location,
    )


def debug_mode(evidence: Evidence) -> Iterator[Finding]:
    if (stall := find_stall(evidence, "debug-mode")) is None:
        return
    program = stall.program
    if launches_block(stall.samples):
        found = syntax.find(
            program, lambda node: isinstance(node, ast.Constant) and node.value == "CUDA_LAUNCH_BLOCKING"
        )
        what, why, fix = (
            "`CUDA_LAUNCH_BLOCKING`",
            "makes the host wait for every kernel",
            "Unset `CUDA_LAUNCH_BLOCKING`.",
        )
    else:
        found = syntax.calls_to(program, "detect_anomaly")
        found += syntax.find(program, lambda node: isinstance(node, ast.keyword) and node.arg == "detect_anomaly")
        what, why = "anomaly detection", "records a traceback for every operation and checks every gradient"
        fix = "Remove `set_detect_anomaly(True)`, or `detect_anomaly`, once the debugging is done."
    yield stall.finding(
        f"launching kernels with {what} on",
        [f"{words.sentence(what)} {why}. Some of this time may remain without it."],
        stall.speedup,
        fix=fix,
        location=found[0].location if found else _where(stall)[1],
        speedup_is_ceiling=True,
    )
