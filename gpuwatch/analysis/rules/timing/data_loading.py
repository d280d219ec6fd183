"""The GPU waits for data."""

import math
from typing import NamedTuple

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.rules import Family, Findings, MeasuredRun, Process, Rule
from gpuwatch.analysis.rules.helpers import quote_line
from gpuwatch.analysis.rules.stalls import Stall, find_stall
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.loader_edits import change_loader, setting
from gpuwatch.analysis.timing.activities import Activity, is_in_data_loader
from gpuwatch.analysis.timing.cpu_budget import Cores
from gpuwatch.analysis.words import at
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Frame, Loader

_NEEDS = (sources.LOADERS, sources.CPU_USE)
_IDLE_WORKER, _BUSY_WORKER = 0.1, 0.6
_SAMPLE_AT_ONCE = "Generate all the indices of an epoch at once. More workers cannot help."
_USE_WORKERS = "One thread cannot keep up. Move its code into a dataset, and load that with several `num_workers`."
_PREPARE_AHEAD = (
    "Prepare the batches ahead of the loop, in other processes: "
    "give the iterator more workers if it has any, or move its code into a dataset for a DataLoader with workers."
)


def _awaited_loader(stall: Stall) -> Loader | None:
    process, samples = stall.process, stall.samples
    in_loader = samples.where(
        stack for stack in samples.by_stack(stall.weights) if is_in_data_loader(process.stacks.frames(stack))
    )
    if stall.share_in(in_loader) <= 0.5:
        return None
    loaders = process.facts.by_id(Loader)
    # The batch that arrives after a wait is the one that was waited for.
    batches = [events for events in process.events.of("batch") if events.series.owner in loaders]
    waited = stall.weights > 0
    if len(batches) > 1:
        due = np.array(
            [np.append(each.times, np.inf)[np.searchsorted(each.times, samples.time[waited])] for each in batches]
        )
        batches = [batches[int(np.bincount(due.argmin(axis=0), stall.weights[waited]).argmax())]]
    return loaders[batches[0].series.owner] if batches else None


def _cores_phrase(cores: Cores) -> str:
    limit = "The cgroup quota" if cores.by_quota else "CPU affinity"
    allowed = f"{limit} allows this job {cores.available:g} {words.agreeing(cores.available, 'core', 'cores')}"
    return f"{allowed}, shared by {cores.ranks} ranks" if cores.ranks > 1 else allowed


def _lines_inside(stall: Stall, weights: np.ndarray) -> list[tuple[Frame, float]]:
    """The user's lines that the training thread ran for the loader."""

    def inside(stack: int) -> Frame | None:
        frame = stall.process.stacks.user_frame(stack)
        return None if frame == stall.samples.calling_frame(stack) else frame

    return stall.samples.hot_lines(weights, inside)


def _dataset_line(stall: Stall) -> list[str]:
    if not stall.samples.operands:  # without the close look, samples land where the GIL is released, on another line
        return []
    lines = _lines_inside(stall, _fetching(stall))[:1]
    return [f"The dataset's hottest line is {quote_line(stall.process, frame)}." for frame, _ in lines]


def _fetching(stall: Stall) -> np.ndarray:
    """Seconds for each sample, whether or not the GPU still had work."""
    return stall.samples.seconds * (stall.samples.activity == Activity.DATA_LOADING) * stall.scope.rows


class _Advice(NamedTuple):
    waiting_for: str
    facts: list[str]
    fix: str
    changes: list[edits.Edit]
    ceiling: float = math.inf  # of the speed-up that the cores allow


@Rule(causes.INPUT_STARVED, Family.TIMING, needs=_NEEDS, gives_way_to=(causes.CPU_LIMITED,))
def input_starved(run: MeasuredRun) -> Findings:
    """Cause: the GPU waits for a batch. The finding says why: there are no workers, the workers are busy, they get no
    CPU core, they wait for storage, or the sampler is slow.
    Proof: the GPU is idle while the training loop is inside a DataLoader (after its first batch) or another iterator.
    Fix: set `num_workers` to the number that fits the measured load and the available cores. (diff)
    """
    if (stall := find_stall(run, causes.INPUT_STARVED)) is None:
        return
    cores, loader = run.cores(stall.process), _awaited_loader(stall)
    if loader is None and (thread := stall.other_thread()):
        advice = _Advice("another thread to prepare the next batch", [thread[1]], _USE_WORKERS, [])
    elif loader is None:
        advice = _Advice("the next batch", _dataset_line(stall), _PREPARE_AHEAD, [])
    elif loader.workers and (rebuilt := _rebuilding(stall.process, loader)):
        advice = _Advice("a DataLoader that keeps starting over", [], rebuilt, [])
    else:
        advice = (_with_workers if loader.workers else _without_workers)(stall, loader, cores)
    yield stall.finding(
        f"waiting for {advice.waiting_for}",
        [*advice.facts, f"{_cores_phrase(cores)}."],
        advice.fix,
        most_speedup=advice.ceiling,
        diff=edits.diff(advice.changes),
    )


def _without_workers(stall: Stall, loader: Loader, cores: Cores) -> _Advice:
    process, share = stall.process, float(_fetching(stall).sum()) / stall.seconds
    workers = min(max(math.ceil(1.5 * share * stall.speedup), 2), cores.for_workers)
    fact = (
        f"With `{setting(process, 'num_workers')}=0`, the training thread loads each batch of `{loader.dataset}` "
        f"itself, which takes {words.percent(share)} of its time."
    )
    fix, changes = _more_workers(process, loader, workers)
    return _Advice("a DataLoader with no workers", [fact, *_dataset_line(stall)], fix, changes, workers / share)


def _with_workers(stall: Stall, loader: Loader, cores: Cores) -> _Advice:
    lines = _lines_inside(stall, stall.weights)
    if sum(seconds for _, seconds in lines) > stall.weights.sum() / 2:
        fact = f"The sampler runs in the training thread, at {quote_line(stall.process, lines[0][0])}."
        return _Advice(f"the `{loader.sampler}`", [fact], _SAMPLE_AT_ONCE, [])
    load, facts = cores.worker_load, []
    if load is not None:
        who = "Its one worker" if loader.workers == 1 else f"Each of its {loader.workers} workers"
        facts.append(f"{who} used {words.percent(load)} of a core.")
    if load is None or load >= _BUSY_WORKER:
        state, most = "cannot keep up" if load is None else "are all busy", cores.for_workers
        besides = (
            f"Make each sample of `{loader.dataset}` faster to load: decode once and cache, or augment on the GPU."
        )
    elif load >= _IDLE_WORKER and cores.worker_runnable >= _BUSY_WORKER:
        state, most = "do not get the cores that they need", loader.workers
        facts.append(f"Yet they were ready to run {words.percent(cores.worker_runnable)} of the time.")
        besides = "Use `top` to see whether other programs use this job's cores, or the workers start many threads."
    else:
        # Workers that only wait need no core of their own.
        state, most = "themselves wait, on storage or the network", 4 * math.ceil(cores.available)
        besides = "To shorten the wait itself, copy the data to a local disk, or pack small files into shards."
        if cores.worker_on_disk or cores.worker_reads:
            facts.append(
                f"They waited for the disk {words.percent(cores.worker_on_disk)} of the time, and read "
                f"{words.size(cores.worker_reads)} a second."
            )
    epochs, batches = (_count(stall.process, loader, kind) for kind in ("epoch", "batch"))
    workers = min(math.ceil(loader.workers * stall.speedup * 1.2), most, math.ceil(batches / max(epochs, 1)))
    waiting_for = f"a DataLoader whose workers {state}"
    if workers <= loader.workers:
        return _Advice(waiting_for, facts, besides, [], ceiling=1)
    fix, changes = _more_workers(stall.process, loader, workers)
    return _Advice(waiting_for, facts, f"{fix} {besides}", changes, workers / loader.workers)


def _more_workers(process: Process, loader: Loader, workers: int) -> tuple[str, list[edits.Edit]]:
    """There is no diff if adding workers would break the training without other changes."""
    where, changes = change_loader(process, loader, num_workers=workers)
    if loader.yields_gpu_tensors and not loader.workers:
        return f"Have `{loader.dataset}` return CPU tensors, since a worker cannot use CUDA. Then pass {where}.", []
    if loader.iterable and not any("get_worker_info" in text for text in process.code.texts.values()):
        return (
            f"Every worker iterates the whole of an iterable dataset, so first make sure that `{loader.dataset}` "
            f"splits its samples between workers with `get_worker_info()`. Then pass {where}.",
            [],
        )
    return f"Pass {where}.", changes


def _count(process: Process, loader: Loader, kind: str) -> int:
    return sum(events.in_view for events in process.events.of(kind) if events.series.owner == loader.id)


def _rebuilding(process: Process, loader: Loader) -> str | None:
    """The fix for a script that starts its loader over itself, which no setting can prevent."""
    epochs, batches = (_count(process, loader, kind) for kind in ("epoch", "batch"))
    if epochs > 2 and batches < 1.5 * epochs and syntax.calls_to(process, "iter"):
        return "`iter(loader)` starts the loader over for each batch. Make the iterator once, and call `next()` on it."
    if loader.built > 2:
        return (
            f"The DataLoader{at(process.stacks.locate(loader.stack))} was built {words.times(loader.built)}. "
            f"Build it once, with `{setting(process, 'persistent_workers')}=True`."
        )
    return None


@Rule(causes.WORKER_RESPAWN, Family.TIMING, needs=_NEEDS)
def worker_respawn(run: MeasuredRun) -> Findings:
    """Cause: each epoch starts new workers.
    Proof: the GPU is idle in a DataLoader between the last batch of one epoch and the first batch of the next.
    Fix: pass `persistent_workers=True`. (diff)
    """
    stall = find_stall(run, causes.WORKER_RESPAWN, occasions=1)
    if stall is None or (loader := _awaited_loader(stall)) is None:
        return
    process = stall.process
    restarts = max(_count(process, loader, "epoch") - 1, 1)
    where, changes = change_loader(process, loader, persistent_workers=True)
    rebuilt, wait = _rebuilding(process, loader), words.duration(float(stall.weights.sum()) / restarts)
    fact = (
        f"The DataLoader ended its {words.count(loader.workers, 'worker')} and started new ones "
        f"{words.times(restarts)}. Each time, the GPU waited about {wait} for the first batch."
    )
    yield stall.finding(
        "waiting for new DataLoader workers at the start of each epoch",
        [fact],
        rebuilt or f"Pass {where}.",
        diff=None if rebuilt else edits.diff(changes),
    )


@Rule(causes.CPU_LIMITED, Family.TIMING, needs=_NEEDS)
def cpu_limited(run: MeasuredRun) -> Findings:
    """Cause: the workers or threads need more cores than CPU affinity or the cgroup quota allows.
    Proof: at least 80% of those cores are in use, and the GPU is idle in a DataLoader, or in your own code while torch
    has more threads than cores.
    Fix: give the job more cores, or do less work on the CPU.
    """
    if (stall := find_stall(run, causes.CPU_LIMITED)) is None:
        return
    cores, loader = run.cores(stall.process), _awaited_loader(stall)
    if loader and loader.workers:
        wanted, option = words.count(cores.workers, "loader worker"), setting(stall.process, "num_workers")
        meanwhile = f"More workers cannot help: `{option}={cores.for_workers}` is all that these cores can run."
    else:
        wanted = words.count(cores.threads, "torch thread")
        meanwhile = f"Until then, set `OMP_NUM_THREADS={max(int(cores.available / cores.ranks), 1)}`."
    who, enough = words.agreeing(cores.ranks, "It", "Each rank"), math.ceil(cores.available * stall.speedup)
    yield stall.finding(
        "waiting for work that has too few CPU cores",
        [f"{_cores_phrase(cores)}, and {cores.used:.1f} were in use. {who} runs {wanted}."],
        f"Give the job about {enough} cores (Slurm's `--cpus-per-task`, Docker's `--cpus`), "
        f"or do less on the CPU. {meanwhile}",
    )
