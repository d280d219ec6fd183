"""Tells other programs on a GPU from the run's own processes, and finds out whether they use it."""

import itertools

import numpy as np

from gpuwatch.analysis.gpus.gpu import Gpu, OthersWork
from gpuwatch.recording.facts import GpuProcess

_LASTING_SHARE, _NOTABLE_USE = 0.1, 0.1
_SHORTEST_LOOK = 0.35
_NVML_LAG = 0.25  # a sample covers up to this much time before it


def find_other_processes(gpu: Gpu, our_pids: set[int], seconds: float) -> tuple[list[GpuProcess], OthersWork | None]:
    """A desktop program counts only if it is seen to work. Many of them are listed on every Windows machine."""
    others = _other_processes(gpu, our_pids, seconds)
    processes = [each for each in others if each.kind == "compute"]
    use = _use_by_process(gpu, {each.pid for each in others})
    if use is None:
        return processes, _use_outside_the_run(gpu) if processes else None
    working = [each for each in others if each.kind == "compute" or use.get(each.pid, 0) >= _NOTABLE_USE]
    share = min(sum(use.get(each.pid, 0) for each in working), 1)
    return working, OthersWork(share, "during") if share >= _NOTABLE_USE else None


def _other_processes(gpu: Gpu, our_pids: set[int], seconds: float) -> list[GpuProcess]:
    """In a container NVML gives the host's PIDs, so our processes are also identified by counting our contexts."""
    contexts = {p.info.pid: p.at(context.time) for p in gpu.seen_by if (context := gpu.context_of(p))}
    held_for = 0.0
    worst: list[GpuProcess] = []
    first_seen: dict[int, float] = {}
    for (time, on_gpu), (until, _) in itertools.pairwise([*gpu.process_lists, (seconds, [])]):
        on_gpu = [each for each in on_gpu if each.kind != "mps-server"]  # it runs our own kernels for us
        unknown = [each for each in on_gpu if not each.ours and each.pid not in our_pids]
        unmatched = len(contexts.keys() - {each.pid for each in on_gpu}) if len(unknown) == len(on_gpu) else 0
        first_seen |= {each.pid: time for each in unknown if each.pid not in first_seen}
        # Ours appeared when our contexts did, so those that appeared furthest from then are other programs.
        unknown.sort(key=lambda each: min((abs(first_seen[each.pid] - t) for t in contexts.values()), default=0))
        if others := unknown[unmatched:]:
            held_for += until - time
            worst = max(worst, others, key=lambda processes: (sum(t.memory or 0 for t in processes), len(processes)))
    return worst if held_for > _LASTING_SHARE * seconds else []


def _use_by_process(gpu: Gpu, others: set[int]) -> dict[int, float] | None:
    """Each other process's mean utilization while this run also used the GPU, as the driver reports it."""
    table = gpu.use_by_process
    if not table:
        return None
    theirs = np.isin(table["pid"], list(others))
    # If none of our use shows, the driver may have counted it for another PID, as it does under MPS.
    ours = table["time"][~theirs & (table["percent"] > 0)]
    if not len(ours):
        return None
    rows = (table["time"] >= ours[0]) & (table["time"] <= ours[-1])
    polls = int(np.count_nonzero(np.diff(table["time"][rows], prepend=-np.inf) > 0.1))
    return {pid: float(table["percent"][rows & (table["pid"] == pid)].sum()) / 100 / polls for pid in others}


def _use_outside_the_run(gpu: Gpu) -> OthersWork | None:
    """How busy the GPU was while this run had no context on it.

    A GPU that is busier than this run's queue proves nothing, since the run may work on a stream that is not sampled.
    """
    contexts = {process: context for process in gpu.seen_by if (context := gpu.context_of(process))}
    first = min((process.at(context.time) for process, context in contexts.items()), default=np.inf)
    last = max((reader.end for reader, _ in gpu.read_by), default=np.inf)
    covered, busy = gpu.busy_between(np.array([0, first - _NVML_LAG, last + _NVML_LAG, np.inf]))
    if covered[2] > _SHORTEST_LOOK:
        work = OthersWork(float(busy[2] / covered[2]), "after")
        # If the GPU is idle and the other process has ended, it may still have worked until then.
        if work.share >= _NOTABLE_USE or gpu.process_lists[-1][1]:
            return work if work.share >= _NOTABLE_USE else None
    share = float(busy[0] / covered[0]) if covered[0] > _SHORTEST_LOOK else 0.0
    return OthersWork(share, "before") if share >= _NOTABLE_USE else None
