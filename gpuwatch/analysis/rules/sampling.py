"""Data-parallel ranks draw the same samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.analysis import syntax, words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.frameworks import framework_of
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import boards_used, ids, ranks_named
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import Draw, Loader, Series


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
        devices=ids(boards_used(evidence, same)),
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
    framework = framework_of(program)
    if loader.iterable:
        return f"No DistributedSampler can split `{loader.dataset}`: have it yield only the share of its own rank."
    if loader.sampler == "DistributedSampler":
        return "Drop the DistributedSampler's `rank` and `num_replicas`: by default it takes each rank's own."
    if loader.sampler not in ("RandomSampler", "SequentialSampler"):
        return f"Seed the `{loader.sampler}` with the rank, or give each rank a share, as a DistributedSampler would."
    if framework == "accelerate":
        return "Pass the DataLoader through `accelerator.prepare()`, which does the work of a DistributedSampler."
    if framework == "lightning":
        return "Leave Lightning's `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`."
    return (
        "Give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, "
        "and call `sampler.set_epoch(epoch)` before each epoch."
    )
