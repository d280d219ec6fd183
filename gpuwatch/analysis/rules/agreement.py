"""The ranks run, but do not train one model on different data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import at, count_of, heaviest, ids
from gpuwatch.analysis.rules.ranks import ranks_named
from gpuwatch.analysis.rules.wrappers import call_the_wrapper, entry_into
from gpuwatch.recording.facts import Draw, Loader, Reductions, Series

_FEWEST_UNREDUCED = 3


def _data_parallel_group(program: Program) -> str | None:
    """The ranks that average this one's gradients. Tensor-parallel ranks, which share data on purpose, are not."""
    groups = [wrapper.ranks for wrapper in program.wrappers.values() if wrapper.ranks and wrapper.calls]
    groups += [
        series.ranks
        for series in program.log.all(Series)
        if "reduce_scatter" in series.label and any("fsdp" in frame.file for frame in program.stack(series.stack))
    ]
    return groups[0] if groups else None


def _training_loader(evidence: Evidence, program: Program) -> Loader | None:
    """The one whose batches come between optimizer steps."""
    steps = evidence.samples[program].phases.steps
    if steps is None:
        return None
    spread = {
        e.series.owner: len(set(steps.count_at(e.times).astype(int).tolist())) for e in program.events_of("batch")
    }
    owner = max(spread, key=spread.__getitem__, default=None)
    return program.log.by_id(Loader).get(owner) if owner is not None and spread[owner] > 1 else None


def ranks_same_data(evidence: Evidence) -> Iterator[Finding]:
    # Equal indices into different shards are different data, so some tensor's contents must be equal too.
    alike: dict[tuple[object, ...], list[Program]] = defaultdict(list)
    loaders = {}
    for program in evidence.job.ranks.values():
        group, loader = _data_parallel_group(program), _training_loader(evidence, program)
        draws = [draw for draw in program.log.all(Draw) if loader and draw.loader == loader.id]
        if group and loader and len(draws) > 1:
            loaders[program] = loader, len(draws)
            indices = tuple(draw.indices for draw in draws)
            for position, checksums in enumerate(zip(*(draw.contents for draw in draws), strict=False)):
                if len(set(checksums)) == len(checksums) or len(set(checksums)) > 2:
                    alike[group, indices, position, checksums].append(program)
    same = list(dict.fromkeys(program for programs in alike.values() if len(programs) > 1 for program in programs))
    if not same:
        return
    program, copies = same[0], max(map(len, alike.values()))
    loader, batches = loaders[program]
    construction = syntax.call_at(program, loader.stack, "DataLoader")
    location = syntax.place(construction) or program.locate(loader.loop_stack)
    if loader.sampler == "_InfiniteConstantSampler":
        fix = (
            f"`{loader.dataset}` is an iterable dataset, which no DistributedSampler can split: have it yield only "
            "every rank's own share."
        )
    else:
        fix = {
            "accelerate": (
                "Pass the DataLoader through `accelerator.prepare()`, which does the work of a DistributedSampler."
            ),
            "lightning": (
                "Leave Lightning's `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`."
            ),
        }.get(
            framework_of(program),
            "Give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
            "`sampler.set_epoch(epoch)` before each epoch.",
        )
    yield Finding(
        id="ranks-same-data",
        severity="critical",
        devices=ids(board for each in same for board in evidence.hardware.used(each)),
        title=f"{words.sentence(ranks_named(same))} train on the same samples, so {copies} GPUs do the work of one.",
        evidence=[
            f"Their first {batches} batches of `{loader.dataset}` had the same indices and the same contents.",
            (
                f"The DataLoader{at(location)} has a `{loader.sampler}`. DDP averages gradients, and does not split "
                "the data."
            ),
        ],
        fix=fix,
        location=location,
        corrupts_training=True,
    )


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
    bare = [call for call in program.calls if call.site.bypassed in wrappers and call.site.grad]
    facts = [
        (
            f"The last {words.count(streak.unreduced, f'`{steps.label}` step')} of rank {program.rank} had no gradient "
            "reduction before them."
        )
    ]
    location, changes, modules = program.locate(steps.stack), [], []
    if call := heaviest(bare):
        wrapper = wrappers[call.site.bypassed]
        entry = entry_into(program, call.site.stack, wrapper)
        location, changes, modules = (
            program.location_of(entry.frame),
            call_the_wrapper(program, entry),
            [program.path(wrapper.inner)],
        )
        cause = (
            f"{location} calls {words.code(entry.frame.code)}, which bypasses DDP" if entry.frame else "DDP is bypassed"
        )
        facts.append(
            f"{words.count(count_of(bare), 'observed module call')} ran outside the wrapper, which was called "
            f"{words.times(wrapper.calls)}. Only DDP's own `forward()` sets up the all-reduce."
        )
        fix = "Call the DDP wrapper, `model(...)`, in training, and move any other method's work into `forward()`."
    elif wrappers:
        cause, fix = (
            "DDP never reduces their gradients",
            "Run the last backward pass before each step outside `no_sync()`.",
        )
    else:
        cause = "nothing averages their gradients"
        fix = {"accelerate": "Pass the model through `accelerator.prepare()`, and use what it returns."}.get(
            framework_of(program), "Wrap the model in `DistributedDataParallel`, and call the wrapper."
        )
    yield Finding(
        id="gradients-not-synced",
        severity="critical",
        devices=ids(board for each in drifting for board in evidence.hardware.used(each)),
        title=f"The ranks train different models: {cause}.",
        evidence=facts,
        fix=fix,
        location=location,
        diff=edits.diff(changes),
        modules=modules,
        corrupts_training=True,
    )
