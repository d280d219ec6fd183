"""The ranks step their optimizers without averaging their gradients."""

from typing import NamedTuple

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule, thresholds
from gpuwatch.analysis.rules.helpers import count_of, gpus_used, heaviest, ids
from gpuwatch.analysis.source import edits
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.source.wrapper_entry import call_the_wrapper, entry_into, wrapper_name
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Reductions, Series, Wrapper

_NEEDS = (*sources.WHERE_MODULES_RAN, sources.COLLECTIVES, sources.GRADIENT_SYNC)


class _Cause(NamedTuple):
    phrase: str
    fix: str
    facts: tuple[str, ...] = ()
    location: Location | None = None  # by default, the optimizer's step
    diff: str | None = None
    modules: tuple[str, ...] = ()


@Rule("gradients-not-synced", Family.DISTRIBUTED, needs=_NEEDS)
def gradients_not_synced(run: MeasuredRun) -> Findings:
    """Cause: training bypasses DDP or stays under `no_sync()`, or trained parameters are in no DDP. **The ranks train
    different models.**
    Proof: the last three or more optimizer steps had no gradient reduction, and that is more than twice as many steps
    as ever passed without one before.
    Fix: call the wrapper. (diff)
    """
    drifting = {
        process: streak
        for process in run.job.ranks.values()
        for streak in process.facts.by_id(Reductions).values()
        # If earlier streaks ended in a reduction, the script syncs on a schedule, as in local SGD.
        if streak.unreduced >= max(thresholds.FEWEST_UNSYNCED_STEPS, 2 * streak.longest_before + 1)
    }
    sizes = {process.facts.by_id(Series)[streak.id].parameter_bytes for process, streak in drifting.items()}
    if len(drifting) < min(2, len(run.job.ranks)) or len(sizes) != 1:  # each rank has a different model
        return
    process, streak = next(iter(drifting.items()))
    steps = process.facts.by_id(Series)[streak.id]
    wrappers = {each.id: each for each in process.wrappers.values() if each.kind == "DistributedDataParallel"}
    cause = _bypassed(process, wrappers) or _partly_outside(process, streak) or _never_reduced(process, wrappers)
    last_steps = words.count(streak.unreduced, f"`{steps.label}` step")
    whose = " of those parameters" if streak.outside_bytes and not cause.modules else ""
    yield Finding(
        severity="critical",
        devices=ids(gpus_used(run, drifting)),
        title=f"The ranks train different models: {cause.phrase}.",
        evidence=[
            *cause.facts,
            f"The last {last_steps} of rank {process.rank} had no gradient reduction{whose} before them.",
        ],
        fix=cause.fix,
        measurements={"unsynced_steps": streak.unreduced},
        location=cause.location or process.stacks.locate(steps.stack),
        diff=cause.diff,
        modules=list(cause.modules),
        corrupts_training=True,
    )


def _bypassed(process: Process, wrappers: dict[int, Wrapper]) -> _Cause | None:
    outside = [call for call in process.calls if call.site.bypassed in wrappers and call.site.grad]
    if (call := heaviest(outside)) is None:
        return None
    wrapper = wrappers[call.site.bypassed]
    entry = entry_into(process, call.site.stack, wrapper)
    location, name = process.code.location_of(entry.frame), wrapper_name(process, wrapper, entry)
    fact = (
        f"{words.count(count_of(outside), 'observed module call')} ran outside the wrapper, "
        f"which was {words.called(wrapper.calls)}. Only DDP's own `forward()` sets up the all-reduce."
    )
    return _Cause(
        f"{location} calls {words.code(entry.frame.code)}, which bypasses DDP" if entry.frame else "DDP is bypassed",
        f"Call the DDP wrapper, `{name}(...)`, in training, and move any other method's work into `forward()`.",
        (fact,),
        location,
        edits.diff(call_the_wrapper(process, entry)),
        (process.modules.path(wrapper.inner),),
    )


def _partly_outside(process: Process, streak: Reductions) -> _Cause | None:
    if not streak.outside_bytes:
        return None
    unwrapped = (call for call in process.calls if call.site.wrapper == NONE and call.site.grad)
    call = heaviest(call for call in unwrapped if process.modules.has_weights(call.site.module))
    what = f"`{process.modules.kind(call.site.module)}`" if call else "part of the model"
    return _Cause(
        f"{what} is trained outside any DDP wrapper",
        "Put every trained module inside a `DistributedDataParallel`: the same one, or one of its own.",
        (f"The optimizer updates {words.size(streak.outside_bytes)} of parameters that no DDP holds.",),
        process.stacks.locate(call.site.stack) if call else None,
    )


def _never_reduced(process: Process, wrappers: dict[int, Wrapper]) -> _Cause:
    if wrappers:
        fix = "End each step with a `loss.backward()` outside `no_sync()`. `torch.autograd.grad()` reduces nothing."
        return _Cause("DDP never reduces their gradients", fix)
    return _Cause("nothing averages their gradients", framework_of(process).sync_gradients)
