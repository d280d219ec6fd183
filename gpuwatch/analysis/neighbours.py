"""Tells other programs on a card from the run's own processes."""

from __future__ import annotations

import itertools

from gpuwatch.analysis.board import Board
from gpuwatch.recording.facts import Tenant

_LASTING_SHARE = 0.1


def find_neighbours(board: Board, our_pids: set[int], seconds: float) -> list[Tenant]:
    """In a container NVML gives the host's PIDs, so ours are also told by counting our contexts."""
    contexts = {p.process.pid: p.at(context.time) for p in board.seen_by if (context := board.context_of(p))}
    held_for = 0.0
    worst: list[Tenant] = []
    first_seen: dict[int, float] = {}
    for (time, listed), (until, _) in itertools.pairwise([*board.tenancies, (seconds, [])]):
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
