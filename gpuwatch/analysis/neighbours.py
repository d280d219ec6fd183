"""Tells other programs on a card from the run's own processes, and finds out whether they use it."""

from __future__ import annotations

import itertools

import numpy as np

from gpuwatch.analysis.board import Board, OthersWork
from gpuwatch.recording.facts import Tenant

_LASTING_SHARE, _NOTABLE_USE = 0.1, 0.1
_SHORTEST_LOOK = 0.35
_NVML_LAG = 0.25  # a sample covers up to this much time before it


def find_neighbours(board: Board, our_pids: set[int], seconds: float) -> tuple[list[Tenant], OthersWork | None]:
    """A desktop program counts only if it is seen to work. Many of them are listed on every Windows machine."""
    strangers = _strangers(board, our_pids, seconds)
    programs = [each for each in strangers if each.kind == "compute"]
    use = _use_by_process(board, {each.pid for each in strangers})
    if use is None:
        return programs, _use_beside_the_run(board) if programs else None
    working = [each for each in strangers if each.kind == "compute" or use.get(each.pid, 0) >= _NOTABLE_USE]
    share = min(sum(use.get(each.pid, 0) for each in working), 1)
    return working, OthersWork(share, "during") if share >= _NOTABLE_USE else None


def _strangers(board: Board, our_pids: set[int], seconds: float) -> list[Tenant]:
    """In a container NVML gives the host's PIDs, so ours are also told by counting our contexts."""
    contexts = {p.process.pid: p.at(context.time) for p in board.seen_by if (context := board.context_of(p))}
    held_for = 0.0
    worst: list[Tenant] = []
    first_seen: dict[int, float] = {}
    for (time, listed), (until, _) in itertools.pairwise([*board.tenancies, (seconds, [])]):
        listed = [each for each in listed if each.kind != "mps-server"]  # it runs our own kernels for us
        unknown = [each for each in listed if not each.ours and each.pid not in our_pids]
        unmatched = len(contexts.keys() - {each.pid for each in listed})
        if len(unknown) < len(listed):
            unmatched = 0
        first_seen |= {each.pid: time for each in unknown if each.pid not in first_seen}
        # Ours appeared when our contexts did, so those that came longest before or after are the strangers.
        unknown.sort(key=lambda each: min((abs(first_seen[each.pid] - t) for t in contexts.values()), default=0))
        if strangers := unknown[unmatched:]:
            held_for += until - time
            worst = max(worst, strangers, key=lambda tenants: (sum(t.memory or 0 for t in tenants), len(tenants)))
    return worst if held_for > _LASTING_SHARE * seconds else []


def _use_by_process(board: Board, strangers: set[int]) -> dict[int, float] | None:
    """Each stranger's mean use of the card while this run used it too, by the driver's own account."""
    table = board.use_by_process
    if not table:
        return None
    theirs = np.isin(table["pid"], list(strangers))
    # If none of our use shows, the driver may have counted it for another PID, as it does under MPS.
    ours = table["time"][~theirs & (table["percent"] > 0)]
    if not len(ours):
        return None
    rows = (table["time"] >= ours[0]) & (table["time"] <= ours[-1])
    polls = int(np.count_nonzero(np.diff(table["time"][rows], prepend=-np.inf) > 0.1))
    return {pid: float(table["percent"][rows & (table["pid"] == pid)].sum()) / 100 / polls for pid in strangers}


def _use_beside_the_run(board: Board) -> OthersWork | None:
    """How busy the card was while this run had no context on it.

    A card that is busier than this run's queue proves nothing, since the run may work on a stream that is not probed.
    """
    contexts = {program: context for program in board.seen_by if (context := board.context_of(program))}
    first = min((program.at(context.time) for program, context in contexts.items()), default=np.inf)
    last = max((reader.end for reader, _ in board.read_by), default=np.inf)
    covered, busy = board.busy_between(np.array([0, first - _NVML_LAG, last + _NVML_LAG, np.inf]))
    if covered[2] > _SHORTEST_LOOK:
        work = OthersWork(float(busy[2] / covered[2]), "after")
        if work.share >= _NOTABLE_USE or board.tenancies[-1][1]:  # or else it has ended, and may have worked till then
            return work if work.share >= _NOTABLE_USE else None
    share = float(busy[0] / covered[0]) if covered[0] > _SHORTEST_LOOK else 0.0
    return OthersWork(share, "before") if share >= _NOTABLE_USE else None
