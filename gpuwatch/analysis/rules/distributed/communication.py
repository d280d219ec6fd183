"""The ranks arrive together, and their communication still holds them up."""

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule, thresholds
from gpuwatch.analysis.rules.helpers import gpus_used, ids
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.timing.pace import speedup_without, step_seconds
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, AllReduceTiming

_CHECK_LINKS = "Check the links with `nvidia-smi topo -m` and `NCCL_DEBUG=INFO`."
_FIXES = {
    "gradients": "Communicate less for the same compute: use a larger batch, gradient accumulation under `no_sync()`, "
    "or `bf16_compress_hook`.",
    "fsdp": "Communicate less for the same compute: use a larger batch, bfloat16 for the parameters and gradients, or "
    "`reshard_after_forward=False`. If the model fits one GPU, DDP communicates less.",
}
_OTHER_COLLECTIVE = (
    "Call this collective less often, on fewer and larger tensors, or with `async_op=True` beside other work."
)


@Rule(causes.COMMUNICATION_BOUND, Family.DISTRIBUTED, needs=(sources.COLLECTIVES,))
def communication_bound(run: MeasuredRun) -> Findings:
    """Cause: the ranks reach each collective together, but the communication itself takes long.
    Proof: for a fifth of the time, a GPU stands still in collectives although every rank has arrived. CUDA events time
    this for DDP, FSDP and the script's own collectives. Communication that compute hides does not count.
    Fix: use a larger batch, gradient accumulation, gradient compression, or faster links.
    """
    ranks = list(run.job.ranks.values())
    if not ranks or not run.ledgers:  # traffic between CPUs says nothing of what it would be between GPUs
        return
    if stall := find_stall(run, causes.COMMUNICATION_BOUND, least=thresholds.TRAFFIC_SHARE):
        yield _from_the_ledger(run, stall)
    elif not run.waits.traffic:
        yield from _from_ddp_timers(run, ranks)


def _from_the_ledger(run: MeasuredRun, stall: Stall) -> Finding:
    process, facts = stall.process, ["Time spent waiting for a late rank is not counted in this."]
    calls = run.waits.traffic_by_call.get(process, {})
    if sum(calls.values()) < stall.weights.sum() / 2:  # the host itself was blocked, so the samples show the line
        return stall.finding("blocked in collectives", facts, f"{_OTHER_COLLECTIVE} {_CHECK_LINKS}")
    operation, stack = max(calls, key=calls.__getitem__)
    fix = _FIXES.get(operation, _OTHER_COLLECTIVE)
    reductions = sum(each.in_view for each in process.events.of(COLLECTIVE) if each.series.operation == "gradients")
    steps = stall.samples.phases.steps
    if operation == "gradients" and steps and reductions >= 1.5 * steps.in_view:
        facts.append(f"DDP reduces the gradients {words.times(round(reductions / steps.in_view))} for each step.")
        fix = "Run every micro-batch but the last under `with model.no_sync():`, so that each step reduces once."
    facts.append("nvidia-smi shows a GPU as busy while it communicates, although it computes nothing.")
    name = {"gradients": "DDP's all-reduce of gradients", "fsdp": "FSDP's communication"}.get(
        operation, f"`{operation}`"
    )
    location = process.stacks.locate(stack)
    return stall.finding(f"waiting for {name}", facts, f"{fix} {_CHECK_LINKS}", location, speedup_is_ceiling=True)


def _from_ddp_timers(run: MeasuredRun, ranks: list[Process]) -> Findings:
    """Older recordings have only these."""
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
        fix=f"{_FIXES['gradients']} {_CHECK_LINKS}",
        measurements={"traffic_seconds_per_step": exposed, "step_seconds": period},
        location=process.stacks.locate(reductions[0].series.stack),
        share=share,
        speedup=round(speedup_without(share), 2),
        speedup_is_ceiling=True,
    )
