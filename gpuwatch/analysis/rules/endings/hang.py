"""No process makes progress."""

from collections import defaultdict
from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Order, Process, Rule
from gpuwatch.analysis.rules.helpers import gpus_used, ids, quote_line, ranks_named
from gpuwatch.analysis.timing.activities import is_in_data_loader
from gpuwatch.analysis.timing.hangs import Hang
from gpuwatch.analysis.words import at
from gpuwatch.ranges import from_ranges
from gpuwatch.recording.facts import COLLECTIVE, Frame, Loader

_SAME_COLLECTIVES = (
    "Every rank must call the same collectives in the same order. "
    "Look for one under `if rank == 0`, and for ranks with different numbers of batches."
)
_FIND_THE_OTHER_SIDE = (
    "Find out what that line waits for, such as a thread or a process that has ended, a lock, or a file. "
    "Give the wait a timeout, so that it raises an error and does not wait for ever."
)
_DDP_COLLECTIVES = {"gradients": "DDP's all-reduce of gradients", "buffers": "DDP's broadcast of buffers"}
_WORKERS = (
    "A worker of the DataLoader sends no batch. Run once with `num_workers=0` to see where the dataset stops, "
    "and pass `timeout=` so that the loader raises an error."
)


@Rule("hang", Family.ENDINGS, order=Order.STOPS_THE_RUN)
def hang(run: MeasuredRun) -> Findings:
    """Cause: a process waits for something that never comes. In a distributed job, the ranks call different
    collectives, or one of them never arrives.
    Proof: no process has made a step, called a model or taken a batch for 10 s, and for twice the longest step. Each
    one is stuck on one line. None of them compiles, loads, saves, computes or moves data, and neither do its children
    or its GPU. A rank that waits for the others counts as stuck, even though CUDA keeps its CPU and its GPU busy. With
    such a rank 8 s are enough, and 5 s if all ranks wait. If all wait at one line after the same collectives, and their
    GPUs still have work, it takes 30 s.
    Fix: look at the line that the finding gives for each process, and at which collectives the ranks disagree on.
    """
    job, found = run.job, run.hang
    if found is None:
        return
    places: dict[tuple[Frame | None, bool], list[Process]] = defaultdict(list)
    for process, each in found.positions.items():
        places[process.stacks.user_frame(each.stack), process in found.waiting].append(process)
    # The likely cause is the rank that differs: one that is not waiting, or else the smallest group.
    ordered = sorted(places.items(), key=lambda pair: (pair[0][1], len(pair[1])))
    facts = [_where_they_are(run, found, processes, frame) for (frame, _), processes in ordered[:6]]
    if gone := [process for process in job.ranks.values() if process not in found.positions]:
        facts.append(f"{words.sentence(ranks_named(gone))} had already ended.")
    if job.missing_ranks:
        facts.append(f"Nothing was recorded for {words.numbered('rank', job.missing_ranks)}.")
    (frame, _), suspects = ordered[0]
    location, seconds = suspects[0].code.location_of(frame), words.duration(found.seconds)
    if job.ranks:
        stuck = f"{ranks_named(suspects)} {words.agreeing(len(suspects), 'is', 'are')} stuck{at(location)}"
        title = f"No rank has made progress for {seconds}; {stuck}."
        facts += _how_the_ranks_differ(list(job.ranks.values()))
    else:
        title = f"The script has made no progress for {seconds}; it is stuck{at(location)}."
    if any(found.positions[process].gpu_has_work for process in found.waiting):
        facts.append("A GPU that waits in NCCL reads 100% busy in nvidia-smi, although it computes nothing.")
    if not found.waiting:
        facts.append("In that time it used almost no CPU, moved no data, and had nothing queued on a GPU.")
    # If a signal ended another rank first, these only wait for it.
    came_first = job.death is None or job.death.process in found.positions
    yield Finding(
        severity="critical",
        devices=ids(gpus_used(run, job.processes)),
        title=title,
        evidence=facts,
        fix=_fix(found, suspects[0]),
        measurements={"seconds": found.seconds},
        location=location,
        span=(found.since, found.since + found.seconds),
        explains_crash=job.outcome == "crashed" and came_first and job.crashed in (None, *found.positions),
    )


def _where_they_are(run: MeasuredRun, found: Hang, processes: list[Process], frame: Frame | None) -> str:
    first, position = processes[0], found.positions[processes[0]]
    who = words.sentence(ranks_named(processes)) if first.world > 1 else "The script"
    state = "stuck" if first.world == 1 else "stuck outside any collective"
    if first in found.waiting:
        series = max(first.events.of(COLLECTIVE), key=lambda events: events.times[-1], default=None)
        name = series.series.operation if series else ""
        latest = f" (its latest collective is {_DDP_COLLECTIVES.get(name, f'`{name}`')})" if name else ""
        state = f"waiting for {'its GPU, which waits for ' * position.blocked_by_gpu}the other ranks{latest}"
    place = quote_line(first, frame) if frame else f"`{first.stacks.frames(position.stack)[-1].function}`, in a library"
    return f"{who}: {state}, after {words.count(run.steps(first), 'step')}, at {place}."


def _how_the_ranks_differ(ranks: list[Process]) -> Iterator[str]:
    counts: dict[tuple[str, ...], dict[Process, int]] = defaultdict(dict)
    for process in ranks:
        for events in process.events.of(COLLECTIVE):
            counts[events.series.operation, events.series.label, events.series.ranks][process] = events.total
    for (name, _, members), by_rank in list(counts.items())[:8]:
        in_group = [process for process in ranks if process.rank in from_ranges(members)]
        by_count: dict[int, list[Process]] = defaultdict(list)
        for process in in_group:
            by_count[by_rank.get(process, 0)].append(process)
        if len(by_count) > 1:
            what = {"gradients": "Backward passes that reduce gradients", "buffers": "Broadcasts of DDP's buffers"}
            each = (f"{count:,} on {ranks_named(processes)}" for count, processes in sorted(by_count.items()))
            yield f"{what.get(name, f'Calls of `{name}`')}: {words.listing(each)}."


def _fix(found: Hang, process: Process) -> str:
    if process in found.waiting:
        return _SAME_COLLECTIVES
    has_workers = any(loader.workers for loader in process.facts.all(Loader))
    is_loading = is_in_data_loader(process.stacks.frames(found.positions[process].stack))
    fix = _WORKERS if has_workers and is_loading else _FIND_THE_OTHER_SIDE
    return f"The other ranks wait for rank {process.rank}. {fix}" if found.waiting else fix
