"""Data-parallel ranks train on the same samples."""

from collections import defaultdict

from gpuwatch.analysis import words
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule
from gpuwatch.analysis.rules.helpers import gpus_used, ids, ranks_named
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.source.frameworks import framework_of
from gpuwatch.analysis.words import at
from gpuwatch.recording import sources
from gpuwatch.recording.facts import BatchChecksum, Loader, Series


def _data_parallel_group(process: Process) -> str | None:
    """The ranks that average this one's gradients. Tensor-parallel ranks share data on purpose, and are left out."""
    groups = [wrapper.ranks for wrapper in process.wrappers.values() if wrapper.ranks and wrapper.calls]
    groups += [
        series.ranks
        for series in process.facts.all(Series)
        if "reduce_scatter" in series.label
        and any(module_of(frame).startswith("torch.distributed.fsdp") for frame in process.stacks.frames(series.stack))
    ]
    return groups[0] if groups else None


def _training_loader(run: MeasuredRun, process: Process) -> Loader | None:
    """The one whose batches come between optimizer steps."""
    steps = run.samples[process].phases.steps
    if steps is None:
        return None
    spread = {
        e.series.owner: len(set(steps.count_at(e.times).astype(int).tolist())) for e in process.events.of("batch")
    }
    owner = max(spread, key=spread.__getitem__, default=None)
    return process.facts.by_id(Loader).get(owner) if owner is not None and spread[owner] > 1 else None


@Rule("ranks-same-data", Family.DISTRIBUTED, needs=(*sources.WHERE_MODULES_RAN, sources.COLLECTIVES))
def ranks_same_data(run: MeasuredRun) -> Findings:
    """Cause: the DataLoader has no `DistributedSampler`.
    Proof: the ranks' first batches have the same indices, a tensor in them has the same contents, and the model gets
    each whole batch. gpuwatch misses this fault if augmentation changes every tensor, or if there is no DataLoader.
    Fix: add the sampler, or the framework's equivalent.
    """
    # Equal indices into different shards are different data, so some tensor's contents must be equal too.
    alike: dict[tuple[object, ...], list[Process]] = defaultdict(list)
    loaders = {}
    for process in run.job.ranks.values():
        group, loader = _data_parallel_group(process), _training_loader(run, process)
        first_batches = [batch for batch in process.facts.all(BatchChecksum) if loader and batch.loader == loader.id]
        if group and loader and len(first_batches) > 1 and _takes_whole_batches(process, loader):
            loaders[process] = loader, len(first_batches)
            indices = tuple(batch.indices for batch in first_batches)
            for position, checksums in enumerate(zip(*(batch.contents for batch in first_batches), strict=False)):
                if len(set(checksums)) == len(checksums) or len(set(checksums)) > 2:
                    alike[group, indices, position, checksums].append(process)
    same = list(dict.fromkeys(process for processes in alike.values() if len(processes) > 1 for process in processes))
    if not same:
        return
    process, copies = same[0], max(map(len, alike.values()))
    loader, batches = loaders[process]
    construction = syntax.call_at(process, loader.stack, "DataLoader")
    location = syntax.place(construction) or process.stacks.locate(loader.loop_stack)
    what_matched = "contents" if loader.iterable else "indices and the same contents"
    sampler = "an iterable dataset" if loader.iterable else f"a `{loader.sampler}`"
    yield Finding(
        severity="critical",
        devices=ids(gpus_used(run, same)),
        title=f"{words.sentence(ranks_named(same))} train on the same samples, so {copies} GPUs do the work of one.",
        evidence=[
            f"Their first {batches} batches of `{loader.dataset}` had the same {what_matched}.",
            f"The DataLoader{at(location)} has {sampler}. DDP averages gradients, and does not split the data.",
        ],
        fix=_how_to_split_data(process, loader),
        measurements={"ranks_alike": copies, "batches_compared": batches},
        location=location,
        corrupts_training=True,
    )


def _takes_whole_batches(process: Process, loader: Loader) -> bool:
    """A rank may pick its own share of a common loader, by slicing each batch or by skipping batches."""
    batches = next(events for events in process.events.of("batch") if events.series.owner == loader.id)
    forwards = max((events.total for events in process.events.of("forward")), default=batches.total)
    shapes = [call.site.shape for call in process.calls if call.site.outermost and call.site.grad and call.site.shape]
    size = loader.batch_size or 1
    rows = max((size if size in shape else shape[0] for shape in shapes), default=size)
    return forwards * rows >= 0.75 * batches.total * size


def _how_to_split_data(process: Process, loader: Loader) -> str:
    if loader.iterable:
        return f"No DistributedSampler can split `{loader.dataset}`: have it yield only the share of its own rank."
    if loader.sampler == "DistributedSampler":
        return "Drop the DistributedSampler's `rank` and `num_replicas`: by default it takes each rank's own."
    if loader.sampler not in ("RandomSampler", "SequentialSampler"):
        return f"Seed the `{loader.sampler}` with the rank, or give each rank a share, as a DistributedSampler would."
    return framework_of(process).split_data
