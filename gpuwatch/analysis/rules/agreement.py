"""The ranks run, but do not train one model on different data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.analysis import edits, syntax, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import count_of, heaviest, ids, ranks_named
from gpuwatch.analysis.rules.entries import call_the_wrapper, entry_into, wrapper_name
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import NONE, Draw, Loader, Reductions, Series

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
        if group and loader and len(draws) > 1 and _takes_whole_batches(program, loader):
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
    drawn = "contents" if loader.iterable else "indices and the same contents"
    sampler = "an iterable dataset" if loader.iterable else f"a `{loader.sampler}`"
    yield Finding(
        id="ranks-same-data",
        severity="critical",
        devices=ids(board for each in same for board in evidence.hardware.used(each)),
        title=f"{words.sentence(ranks_named(same))} train on the same samples, so {copies} GPUs do the work of one.",
        evidence=[
            f"Their first {batches} batches of `{loader.dataset}` had the same {drawn}.",
            f"The DataLoader{at(location)} has {sampler}. DDP averages gradients, and does not split the data.",
        ],
        fix=_how_to_share_out(program, loader),
        location=location,
        corrupts_training=True,
    )


def _takes_whole_batches(program: Program, loader: Loader) -> bool:
    """A rank may pick its own share of a common loader, by slicing each batch or by skipping batches."""
    batches = next(events for events in program.events_of("batch") if events.series.owner == loader.id)
    forwards = max((events.total for events in program.events_of("forward")), default=batches.total)
    shapes = [call.site.shape for call in program.calls if call.site.outermost and call.site.grad and call.site.shape]
    size = loader.batch_size or 1
    rows = max((size if size in shape else shape[0] for shape in shapes), default=size)
    return forwards * rows >= 0.75 * batches.total * size


def _how_to_share_out(program: Program, loader: Loader) -> str:
    if loader.iterable:
        return (
            f"No DistributedSampler can split `{loader.dataset}`: have it yield only the share of the rank that "
            "it is in."
        )
    if loader.sampler == "DistributedSampler":
        return "Drop the DistributedSampler's `rank` and `num_replicas`: by default it takes each rank's own."
    if loader.sampler not in ("RandomSampler", "SequentialSampler"):
        return (
            f"Seed the `{loader.sampler}` with the rank, or give it each rank's own share, as a "
            "DistributedSampler would."
        )
    return {
        "accelerate": (
            "Pass the DataLoader through `accelerator.prepare()`, which does the work of a DistributedSampler."
        ),
        "lightning": "Leave Lightning's `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`.",
    }.get(
        framework_of(program),
        "Give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
        "`sampler.set_epoch(epoch)` before each epoch.",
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
        name = wrapper_name(program, wrapper, entry)
        fix = f"Call the DDP wrapper, `{name}(...)`, in training, and move any other method's work into `forward()`."
    elif streak.outside_bytes:
        outside = [
            call
            for call in program.calls
            if call.site.wrapper == NONE and call.site.grad and program.has_weights(call.site.module)
        ]
        call = heaviest(outside)
        location = program.locate(call.site.stack) if call else location
        what = f"`{program.kind(call.site.module)}`" if call else "part of the model"
        cause = f"{what} is trained outside any DDP wrapper"
        facts = [
            (
                f"`{steps.label}` updates {words.size(streak.outside_bytes)} of parameters that no DDP holds, and "
                "nothing "
                f"else averaged their gradients in {words.count(streak.unreduced, 'step')}."
            )
        ]
        fix = "Put every trained module inside a `DistributedDataParallel`: the same one, or one of its own."
    elif wrappers:
        cause, fix = (
            "DDP never reduces their gradients",
            "End each step with a `loss.backward()` outside `no_sync()`. `torch.autograd.grad()` reduces nothing.",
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
