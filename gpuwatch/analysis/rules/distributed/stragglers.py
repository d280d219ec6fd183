"""The ranks wait for one that comes late."""

import functools
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.rules import Call, Family, Finding, Findings, MeasuredRun, Process, Rule, thresholds
from gpuwatch.analysis.rules.helpers import gpus_used, heaviest, ids, quote_line, ranks_named
from gpuwatch.analysis.rules.registry import all_rules
from gpuwatch.analysis.rules.stalls import find_scope
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity
from gpuwatch.analysis.timing.pace import speedup_without
from gpuwatch.analysis.words import at
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Frame

_AFTER_THE_MODEL = ("gradients", "fsdp")
_AT_ONCE, _LARGER = 0.75, 1.1
_EVEN_OUT = "Give every rank the same amount of work: equal batch sizes and similar sequence lengths."
_SHARE_EVALUATION = "Give every rank an equal share of the evaluation and gather the results, or evaluate less often."
_DO_LESS_ALONE = "All ranks wait for work that only one does. Do it less often, or in another thread or process."
_FIXES = {
    Activity.DATA_LOADING: "Speed up that rank's data loading, or spread the slow samples evenly over the ranks.",
    Activity.SAVING: "Save less often, or in the background with `torch.distributed.checkpoint.async_save`.",
}


def _what_only_it_did(run: MeasuredRun, late: Process, other: Process) -> np.ndarray:
    """For each sample of the late rank: how much of it is time that the other rank did not spend on that line."""
    lateness, spent = run.waits.late[late], {}

    def line_of(process: Process, stack: int) -> tuple[str, int] | None:
        frame = run.samples[process].calling_frame(stack)
        return frame.place if frame else None

    for process in (other, late):
        samples = run.samples[process]
        seconds = samples.overlap(lateness.starts, lateness.ends) * (samples.activity != Activity.COMMUNICATION)
        spent[process] = dict(samples.rank_by(seconds, functools.partial(line_of, process)))
    excess = np.zeros(samples.stack.max(initial=0) + 2)
    for stack in samples.by_stack(seconds):
        line = line_of(late, stack)
        excess[stack] = max(1 - spent[other].get(line, 0) / spent[late][line], 0) if line else 1
    return seconds * excess[samples.stack]


def _merge_with_its_stall(late: Finding, findings: list[Finding]) -> list[Finding]:
    """If most ranks stall at the same time, the stall is the finding. Otherwise it is the cause of the straggler."""
    on_its_gpu = (f for f in findings if all_rules()[f.id].family is Family.SETUP and late.devices[-1:] == f.devices)
    if late.measurements.get("late_on_gpu") and (
        slow_gpu := next((f for f in on_its_gpu if f.severity != "info"), None)
    ):
        slow_gpu.evidence.append(late.title)
        slow_gpu.roles = {gpu: role for gpu, role in late.roles.items() if gpu not in slow_gpu.devices}
        slow_gpu.devices, slow_gpu.share, slow_gpu.speedup = late.devices, late.share, late.speedup
        return [finding for finding in findings if finding is not late]
    stall = next((f for f in findings if f is not late and f.share and f.location == late.location), None)
    if stall is None:
        return findings
    if len(stall.devices) > len(late.devices) / 2 and (late.share or 0) < _AT_ONCE * (stall.share or 0):
        stall.evidence.append(late.title)
        return [finding for finding in findings if finding is not late]
    late.evidence.append(stall.title)
    if stall.id != causes.HOST_WORK:
        late.fix, late.diff = stall.fix, stall.diff
    return [finding for finding in findings if finding is not stall]


@Rule("straggler", Family.DISTRIBUTED, needs=(sources.COLLECTIVES,), merge=_merge_with_its_stall)
def straggler(run: MeasuredRun) -> Findings:
    """Cause: one rank does something that the others do not, has larger inputs, or has a slower GPU.
    Proof: other ranks waited for at least 15% of the time, in three or more collectives. The waits are timed on the
    GPUs. The finding names the line on which the late rank spent more time, or says how its inputs or its GPU differ.
    Fix: do that work less often or outside the training thread, or give every rank the same amount of work.
    """
    waits = run.waits
    totals = {process: lateness.seconds for process, lateness in waits.late.items()}
    if sum(totals.values()) < thresholds.LEAST_SECONDS_WAITED:
        return
    late = max(totals, key=totals.__getitem__)
    culprits = sorted((process for process in totals if totals[process] >= totals[late] / 2), key=totals.__getitem__)
    scopes = {
        p: scope
        for p, lost in waits.waiting.items()
        if (scope := find_scope(run.samples[p], lost, thresholds.FEWEST_DELAYS))
    }
    waiting = [process for process in scopes if process is not late or len(culprits) > 1]
    delays = sum(len(waits.late[process].delays) for process in culprits)
    if not set(waiting) - {late} or delays < thresholds.FEWEST_DELAYS:
        return
    scope = max(scopes.values(), key=lambda each: each.share)
    samples = run.samples[late]
    other = next(process for process in waiting if process is not late)
    weights, on_gpu = _what_only_it_did(run, late, other), _is_late_on_its_gpu(run, late)
    # A rank that is late only in its model's own work may just have got less time on a shared CPU.
    evaluates = weights[samples.evaluating].sum() > weights.sum() / 2
    in_model = not evaluates and float(weights[~np.isin(samples.activity, LAUNCHING)].sum()) < totals[late] / 3
    always_the_same = totals[late] >= 0.8 * sum(totals.values())
    if scope.share < thresholds.WAITING_SHARE or (
        in_model and not on_gpu and not (always_the_same and scope.share >= 2 * thresholds.WAITING_SHARE)
    ):
        return
    lines = samples.hot_lines(weights, samples.calling_frame)
    location = late.code.location_of(lines[0][0] if lines else None)
    activity = Activity(int(np.bincount(samples.activity, weights).argmax()))
    why, facts = (
        f"held up{at(location) or ' in ' + activity.label}",
        list(_how_late(run, late, [] if on_gpu else lines)),
    )
    fix = _SHARE_EVALUATION if evaluates else _EVEN_OUT if in_model else _FIXES.get(activity, _DO_LESS_ALONE)
    if on_gpu and not evaluates:
        location = late.stacks.locate(call.site.stack) if (call := _model_call(late)) else location
        if difference := _how_it_differs(run, late, other):
            why, fact, fix = difference
        else:
            why, fact, fix, location = _where_they_waited(run, other)
        facts.insert(1, fact)
    whom = ranks_named(culprits) if len(culprits) == 1 else "whichever rank came last"
    yield Finding(
        severity="critical" if scope.share >= thresholds.CRITICAL_IDLE_SHARE else "warning",
        devices=ids(gpus_used(run, (*waiting, *culprits))),
        title=f"{words.sentence(ranks_named(waiting))} waited {words.percent(scope.share)} of {scope.phrase} "
        f"for {whom}, {why}.",
        evidence=facts,
        fix=fix,
        measurements={
            "late_rank": late.rank or 0,
            "late_seconds": totals[late],
            "waiting_share": scope.share,
            "late_on_gpu": int(on_gpu),
        },
        location=location,
        share=scope.gain_share,
        in_evaluation=scope.in_evaluation,
        speedup=None if run.job.virtual else round(speedup_without(scope.gain_share), 2),
        roles={
            gpu.id: "Comes late, and the other ranks wait for it."
            if each in culprits
            else f"Waits for rank {late.rank}."
            for each in (*waiting, *culprits)
            for gpu in run.inventory.used(each)
        },
        span=(float(waits.late[late].starts[0]), float(waits.late[late].ends[-1])),
    )


def _is_late_on_its_gpu(run: MeasuredRun, late: Process) -> bool:
    """Its GPU computed for most of the time by which it was late."""
    ledger = next((each for each in run.ledgers.values() if each.samples.process is late), None)
    lateness = run.waits.late[late]
    return bool(lateness.on_gpu and ledger and ledger.idle[ledger.samples.in_loop].sum() < lateness.seconds / 2)


def _model_call(process: Process) -> Call | None:
    return heaviest([call for call in process.calls if call.site.grad] or process.calls)


def _how_it_differs(run: MeasuredRun, late: Process, other: Process) -> tuple[str, str, str] | None:
    """Compares the inputs and the GPUs. Returns the end of the title, a fact, and the fix."""
    own, others = (call.site.mean_input_size if (call := _model_call(each)) else 0 for each in (late, other))
    gpus = [run.inventory.used(each)[0] for each in (late, other) if run.inventory.used(each)]
    if others and own >= _LARGER * others:
        fact = f"Its model's input has {own:,.0f} elements on average, and rank {other.rank}'s has {others:,.0f}."
        return f"whose inputs are {own / others:.1f} times as large", fact, _EVEN_OUT
    if len(gpus) == 2:
        clocks = [float(np.nanmedian(gpu.readings["clock"].astype(float))) if gpu.readings else 0 for gpu in gpus]
        if gpus[0].name != gpus[1].name or 0 < clocks[0] * _LARGER <= clocks[1]:
            described = (
                f"{gpu.title} is a {gpu.name} at {clock:,.0f} MHz" for gpu, clock in zip(gpus, clocks, strict=True)
            )
            fix = f"Use GPUs of the same speed, or give {gpus[0].title} a smaller batch."
            return "which has a slower GPU", f"{words.listing(described)}.", fix
    return None


def _where_they_waited(run: MeasuredRun, waiting: Process) -> tuple[str, str, str, Location | None]:
    """The late rank's extra work lies just before the collective in which the others waited the longest."""
    calls = run.waits.waiting_by_call.get(waiting) or {("gradients", NONE): 0.0}
    operation, stack = max(calls, key=calls.__getitem__)
    location = waiting.stacks.locate(stack)
    fact = "The ranks' inputs are of the same size on average and their GPUs are alike, so the work itself differs."
    fix = "Share the work before that line evenly between the ranks: by its size, and not by the number of its parts."
    return (
        f"whose GPU had more to do{at(location, ' before ')}",
        fact,
        _EVEN_OUT if operation in _AFTER_THE_MODEL else fix,
        location,
    )


def _how_late(run: MeasuredRun, late: Process, lines: list[tuple[Frame, float]]) -> Iterator[str]:
    lateness = run.waits.late[late]
    mean = words.duration(float(lateness.delays.mean()))
    yield f"Rank {late.rank} came last to {words.count(len(lateness.delays), 'collective')}, by {mean} on average."
    for frame, seconds in lines[:2]:
        if seconds > lateness.seconds / 5:
            more = words.duration(seconds)
            yield f"Before those, it spent {more} more than the others at {quote_line(late, frame)}."
    if run.ledgers:
        yield "A GPU that waits in NCCL reads 100% busy in nvidia-smi, so its rank may look the busiest."
