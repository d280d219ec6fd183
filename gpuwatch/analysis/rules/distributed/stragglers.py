"""The ranks wait for each other."""

import functools
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule, thresholds
from gpuwatch.analysis.rules.helpers import gpus_used, ids, quote_line, ranks_named
from gpuwatch.analysis.rules.stalls import find_scope, find_stall
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity
from gpuwatch.analysis.timing.pace import speedup_without, step_seconds
from gpuwatch.analysis.words import at
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, AllReduceTiming, Frame

_AT_ONCE = 0.75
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
    """Cause: one rank does something that the others do not.
    Proof: other ranks waited for at least 15% of the time, in three or more collectives. The finding names the line on
    which the late rank spent more time than the others.
    Fix: do that work less often, or outside the training thread.
    """
    waits = run.waits
    totals = {process: lateness.seconds for process, lateness in waits.late.items()}
    if sum(totals.values()) < thresholds.LEAST_SECONDS_WAITED:
        return
    late = max(totals, key=totals.__getitem__)
    culprits = [process for process, total in totals.items() if total >= totals[late] / 2]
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
    weights = _what_only_it_did(run, late, next(process for process in waiting if process is not late))
    # A rank that is late only in its model's own work may just have got less time on a shared CPU.
    evaluates = weights[samples.evaluating].sum() > weights.sum() / 2
    in_model = not evaluates and float(weights[~np.isin(samples.activity, LAUNCHING)].sum()) < totals[late] / 3
    always_the_same = totals[late] >= 0.8 * sum(totals.values())
    if scope.share < thresholds.WAITING_SHARE or (
        in_model and not (always_the_same and scope.share >= 2 * thresholds.WAITING_SHARE)
    ):
        return
    lines = samples.hot_lines(weights, samples.calling_frame)
    location = late.code.location_of(lines[0][0] if lines else None)
    activity = Activity(int(np.bincount(samples.activity, weights).argmax()))
    whom = ranks_named(culprits) if len(culprits) == 1 else "whichever rank came last"
    yield Finding(
        severity="critical" if scope.share >= thresholds.CRITICAL_IDLE_SHARE else "warning",
        devices=ids(gpus_used(run, (*waiting, *culprits))),
        title=f"{words.sentence(ranks_named(waiting))} waited {words.percent(scope.share)} of {scope.phrase} "
        f"for {whom}, held up{at(location) or ' in ' + activity.label}.",
        evidence=list(_how_late(run, late, lines)),
        fix=_SHARE_EVALUATION if evaluates else _EVEN_OUT if in_model else _FIXES.get(activity, _DO_LESS_ALONE),
        measurements={"late_rank": late.rank or 0, "late_seconds": totals[late], "waiting_share": scope.share},
        location=location,
        share=scope.gain_share,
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


@Rule(causes.COMMUNICATION_BOUND, Family.DISTRIBUTED, needs=(sources.COLLECTIVES,))
def communication_bound(run: MeasuredRun) -> Findings:
    """Cause: the ranks reach each collective together, but the communication itself takes long.
    Proof: DDP's own timers show that a fifth of each step is all-reduce that does not overlap with compute, or the GPU
    is idle inside collectives. This needs real GPUs.
    Fix: use a larger batch, gradient accumulation, gradient compression, or faster links.
    """
    ranks = list(run.job.ranks.values())
    if not ranks or not run.ledgers:  # traffic between CPUs says nothing of what it would be between GPUs
        return
    fix = (
        "Communicate less for the same compute: use a larger batch, gradient accumulation under `no_sync()`, or "
        "`bf16_compress_hook`. Check the links with `nvidia-smi topo -m` and `NCCL_DEBUG=INFO`."
    )
    if stall := find_stall(run, causes.COMMUNICATION_BOUND):
        facts = ["Time spent waiting for a late rank is not counted in this."]
        yield stall.finding("blocked in collectives", facts, f"Call this collective less often. {fix}")
        return
    # In each pass the rank that arrives last waits for nobody, so its time is pure communication.
    passes = list(zip(*(rank.facts.all(AllReduceTiming) for rank in ranks), strict=False))
    if not passes:
        return
    process, exposed = ranks[0], float(np.median([min(t.seconds - t.overlapped for t in each) for each in passes]))
    reductions = [events for events in process.events.of(COLLECTIVE) if events.series.operation == "gradients"]
    period = reductions and step_seconds(reductions[0], run.samples[process].phases)
    if not period or not thresholds.TRAFFIC_SHARE <= (share := exposed / period) < 1:
        return
    yield Finding(
        severity="warning",
        devices=ids(gpus_used(run, ranks)),
        title="The ranks arrive together, and the all-reduce of gradients still holds them up for "
        f"{words.percent(share)} of each step.",
        evidence=[
            f"By DDP's own timers, {words.duration(exposed)} of each {words.duration(period)} step is communication "
            f"that does not overlap with compute, for {words.size(passes[-1][0].gradient_bytes)} of gradients.",
            "NVML counts that time as busy, and so does the ledger.",
        ],
        fix=fix,
        measurements={"traffic_seconds_per_step": exposed, "step_seconds": period},
        location=process.stacks.locate(reductions[0].series.stack),
        share=share,
        speedup=round(speedup_without(share), 2),
        speedup_is_ceiling=True,
    )
