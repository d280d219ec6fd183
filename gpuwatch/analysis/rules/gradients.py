"""The ranks step their optimizers without averaging their gradients."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.analysis import edits, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding, Location
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_used, count_of, heaviest, ids
from gpuwatch.analysis.rules.entries import call_the_wrapper, entry_into, wrapper_name
from gpuwatch.recording.facts import NONE, Reductions, Series, Wrapper

_FEWEST_UNREDUCED = 3


class _Cause(NamedTuple):
    phrase: str
    fix: str
    facts: tuple[str, ...] = ()
    location: Location | None = None  # by default, the optimizer's step
    diff: str | None = None
    modules: tuple[str, ...] = ()


def gradients_not_synced(evidence: Evidence) -> Iterator[Finding]:
    drifting = {
        program: streak
        for program in evidence.job.ranks.values()
        for streak in program.log.by_id(Reductions).values()
        # A streak that reductions have ended before is a schedule, as in local SGD.
        if streak.unreduced >= max(_FEWEST_UNREDUCED, 2 * streak.longest_before + 1)
    }
    sizes = {program.log.by_id(Series)[streak.id].parameter_bytes for program, streak in drifting.items()}
    if len(drifting) < min(2, len(evidence.job.ranks)) or len(sizes) != 1:  # each rank has a model of its own kind
        return
    program, streak = next(iter(drifting.items()))
    steps = program.log.by_id(Series)[streak.id]
    wrappers = {each.id: each for each in program.wrappers.values() if each.kind == "DistributedDataParallel"}
    cause = _bypassed(program, wrappers) or _partly_outside(program, streak) or _never_reduced(program, wrappers)
    last_steps = words.count(streak.unreduced, f"`{steps.label}` step")
    whose = " of those parameters" if streak.outside_bytes and not cause.modules else ""
    yield Finding(
        id="gradients-not-synced",
        severity="critical",
        devices=ids(boards_used(evidence, drifting)),
        title=f"The ranks train different models: {cause.phrase}.",
        evidence=[
            *cause.facts,
            f"The last {last_steps} of rank {program.rank} had no gradient reduction{whose} before them.",
        ],
        fix=cause.fix,
        location=cause.location or program.locate(steps.stack),
        diff=cause.diff,
        modules=list(cause.modules),
        corrupts_training=True,
    )


def _bypassed(program: Program, wrappers: dict[int, Wrapper]) -> _Cause | None:
    bare = [call for call in program.calls if call.site.bypassed in wrappers and call.site.grad]
    if (call := heaviest(bare)) is None:
        return None
    wrapper = wrappers[call.site.bypassed]
    entry = entry_into(program, call.site.stack, wrapper)
    location, name = program.location_of(entry.frame), wrapper_name(program, wrapper, entry)
    fact = (
        f"{words.count(count_of(bare), 'observed module call')} ran outside the wrapper, "
        f"which was {words.called(wrapper.calls)}. Only DDP's own `forward()` sets up the all-reduce."
    )
    return _Cause(
        f"{location} calls {words.code(entry.frame.code)}, which bypasses DDP" if entry.frame else "DDP is bypassed",
        f"Call the DDP wrapper, `{name}(...)`, in training, and move any other method's work into `forward()`.",
        (fact,),
        location,
        edits.diff(call_the_wrapper(program, entry)),
        (program.path(wrapper.inner),),
    )


def _partly_outside(program: Program, streak: Reductions) -> _Cause | None:
    if not streak.outside_bytes:
        return None
    unwrapped = (call for call in program.calls if call.site.wrapper == NONE and call.site.grad)
    call = heaviest(call for call in unwrapped if program.has_weights(call.site.module))
    what = f"`{program.kind(call.site.module)}`" if call else "part of the model"
    return _Cause(
        f"{what} is trained outside any DDP wrapper",
        "Put every trained module inside a `DistributedDataParallel`: the same one, or one of its own.",
        (f"The optimizer updates {words.size(streak.outside_bytes)} of parameters that no DDP holds.",),
        program.locate(call.site.stack) if call else None,
    )


def _never_reduced(program: Program, wrappers: dict[int, Wrapper]) -> _Cause:
    if wrappers:
        fix = "End each step with a `loss.backward()` outside `no_sync()`. `torch.autograd.grad()` reduces nothing."
        return _Cause("DDP never reduces their gradients", fix)
    fix = "Wrap the model in `DistributedDataParallel`, and call the wrapper."
    if framework_of(program) == "accelerate":
        fix = "Pass the model through `accelerator.prepare()`, and use what it returns."
    return _Cause("nothing averages their gradients", fix)
