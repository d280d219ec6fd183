"""The ranks wait for each other."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.activities import LAUNCHING, Activity
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.pace import speedup_without, step_seconds
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_used, ids, quote_line, ranks_named
from gpuwatch.analysis.rules.stalls import SEVERE, find_scope, find_stall
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import Frame, Traffic

_NOTABLE_WAIT, _NOTABLE_TRAFFIC = 0.15, 0.2
_FEWEST_DELAYS, _LEAST_SECONDS_LOST = 3, 0.3
_EVEN_OUT = "Give every rank the same amount of work: equal batch sizes and similar sequence lengths."
_SHARE_EVALUATION = "Give every rank an equal share of the evaluation and gather the results, or evaluate less often."
_DO_LESS_ALONE = "Every rank waits for what one does alone. Do it less often, or in another thread or process."
_FIXES = {
    Activity.DATA_LOADING: "Speed up that rank's data loading, or share the slow samples out evenly.",
    Activity.SAVING: "Save less often, or in the background with `torch.distributed.checkpoint.async_save`.",
}


def _what_only_it_did(evidence: Evidence, late: Program, other: Program) -> np.ndarray:
    """For each of the late rank's probes: its part in the time that a line took there beyond what it took elsewhere."""
    lateness, spent = evidence.waits.late[late], {}

    def line_of(program: Program, stack: int) -> tuple[str, int] | None:
        frame = evidence.samples[program].calling_frame(stack)
        return frame.place if frame else None

    for program in (other, late):
        samples = evidence.samples[program]
        seconds = samples.overlap(lateness.starts, lateness.ends) * (samples.activity != Activity.COMMUNICATION)
        spent[program] = dict(samples.rank_by(seconds, functools.partial(line_of, program)))
    excess = np.zeros(samples.stack.max(initial=0) + 2)
    for stack in samples.by_stack(seconds):
        line = line_of(late, stack)
        excess[stack] = max(1 - spent[other].get(line, 0) / spent[late][line], 0) if line else 1
    return seconds * excess[samples.stack]


def straggler(evidence: Evidence) -> Iterator[Finding]:
    waits = evidence.waits
    totals = {program: lateness.seconds for program, lateness in waits.late.items()}
    if sum(totals.values()) < _LEAST_SECONDS_LOST:
        return
    late = max(totals, key=totals.__getitem__)
    culprits = [program for program, total in totals.items() if total >= totals[late] / 2]
    scopes = {
        p: scope
        for p, lost in waits.waiting.items()
        if (scope := find_scope(evidence.samples[p], lost, _FEWEST_DELAYS))
    }
    waiting = [program for program in scopes if program is not late or len(culprits) > 1]
    if not set(waiting) - {late} or sum(len(waits.late[program].delays) for program in culprits) < _FEWEST_DELAYS:
        return
    scope = max(scopes.values(), key=lambda each: each.share)
    samples = evidence.samples[late]
    weights = _what_only_it_did(evidence, late, next(program for program in waiting if program is not late))
    # A rank that is late only in its model's own work may just have had a slower turn on a shared CPU.
    evaluates = weights[samples.evaluating].sum() > weights.sum() / 2
    in_model = not evaluates and float(weights[~np.isin(samples.activity, LAUNCHING)].sum()) < totals[late] / 3
    always_the_same = totals[late] >= 0.8 * sum(totals.values())
    if scope.share < _NOTABLE_WAIT or (in_model and not (always_the_same and scope.share >= 2 * _NOTABLE_WAIT)):
        return
    lines = samples.hot_lines(weights, samples.calling_frame)
    location = late.location_of(lines[0][0] if lines else None)
    activity = Activity(int(np.bincount(samples.activity, weights).argmax()))
    whom = ranks_named(culprits) if len(culprits) == 1 else "whichever rank came last"
    yield Finding(
        id="straggler",
        severity="critical" if scope.share >= SEVERE else "warning",
        devices=ids(boards_used(evidence, (*waiting, *culprits))),
        title=f"{words.sentence(ranks_named(waiting))} waited {words.percent(scope.share)} of {scope.phrase} "
        f"for {whom}, held up{at(location) or ' in ' + activity.label}.",
        evidence=list(_how_late(evidence, late, lines)),
        fix=_SHARE_EVALUATION if evaluates else _EVEN_OUT if in_model else _FIXES.get(activity, _DO_LESS_ALONE),
        location=location,
        share=scope.gain_share,
        speedup=None if evidence.job.virtual else round(speedup_without(scope.gain_share), 2),
        span=(float(waits.late[late].starts[0]), float(waits.late[late].ends[-1])),
    )


def _how_late(evidence: Evidence, late: Program, lines: list[tuple[Frame, float]]) -> Iterator[str]:
    lateness = evidence.waits.late[late]
    mean = words.duration(float(lateness.delays.mean()))
    yield f"Rank {late.rank} came last to {words.count(len(lateness.delays), 'collective')}, by {mean} on average."
    for frame, seconds in lines[:2]:
        if seconds > lateness.seconds / 5:
            more = words.duration(seconds)
            yield f"Before those, it spent {more} more than the others at {quote_line(late, frame)}."
    if evidence.accounts:
        yield "A GPU that waits in NCCL reads 100% busy in nvidia-smi, so its rank may look the busiest."


def communication_bound(evidence: Evidence) -> Iterator[Finding]:
    ranks = list(evidence.job.ranks.values())
    if not ranks or not evidence.accounts:  # traffic between CPUs says nothing of what it would be between GPUs
        return
    fix = (
        "Exchange less for each unit of compute: a larger batch, gradient accumulation under `no_sync()`, or "
        "`bf16_compress_hook`. Check the links with `nvidia-smi topo -m` and `NCCL_DEBUG=INFO`."
    )
    if stall := find_stall(evidence, "communication-bound"):
        facts = ["Time spent waiting for a late rank is not counted in this."]
        yield stall.finding("blocked in collectives", facts, f"Call this collective less often. {fix}")
        return
    # In each pass the rank that arrives last waits for nobody, so its figure is the traffic's alone.
    passes = list(zip(*(rank.log.all(Traffic) for rank in ranks), strict=False))
    if not passes:
        return
    program, exposed = ranks[0], float(np.median([min(t.seconds - t.overlapped for t in each) for each in passes]))
    reductions = [events for events in program.events_of("meeting") if events.series.label.startswith("gradients")]
    period = reductions and step_seconds(reductions[0], evidence.samples[program].phases)
    if not period or not _NOTABLE_TRAFFIC <= (share := exposed / period) < 1:
        return
    yield Finding(
        id="communication-bound",
        severity="warning",
        devices=ids(boards_used(evidence, ranks)),
        title="The ranks arrive together, and the all-reduce of gradients still holds them up for "
        f"{words.percent(share)} of each step.",
        evidence=[
            f"By DDP's own timers, {words.duration(exposed)} of each {words.duration(period)} step is traffic "
            f"that no compute hides, for {words.size(passes[-1][0].gradient_bytes)} of gradients.",
            "NVML counts that time as busy, and so does the ledger.",
        ],
        fix=fix,
        location=program.locate(reductions[0].series.stack),
        share=share,
        speedup=round(speedup_without(share), 2),
        speedup_is_ceiling=True,
    )
