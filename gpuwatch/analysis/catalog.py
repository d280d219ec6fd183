"""The ids of the findings. They are public: findings.json, --ignore and the docs use them."""

from collections.abc import Iterable

from gpuwatch.errors import GpuwatchError

# The ids that can say why a whole GPU got little or no work.
PLACEMENT = (
    "wrapper-bypassed",
    "wrapper-discarded",
    "wrapper-unused",
    "unregistered-tensor",
    "replica-uses-original",
    "split-mismatch",
    "batch-too-small",
    "not-parallelized",
    "device-excluded",
    "devices-take-turns",
    "model-on-cpu",
    "cuda-unavailable",
    "mask-too-late",
    "ranks-share-gpu",
    "single-rank",
)
IDS = (
    *PLACEMENT,
    "gather-imbalance",
    "device-order",
    "input-starved",
    "worker-respawn",
    "cpu-limited",
    "host-work",
    "host-sync",
    "slow-copy",
    "checkpoint-stall",
    "launch-bound",
    "recompiling",
    "gc-pause",
    "debug-mode",
    "throttled",
    "other-process",
    "underfilled",
    "stray-context",
    "ranks-same-data",
    "gradients-not-synced",
    "straggler",
    "communication-bound",
    "hang",
)


def known_ids(names: Iterable[str]) -> frozenset[str]:
    """Each name may be several ids with commas between them."""
    ids = frozenset(part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(","))
    for unknown in sorted(ids - set(IDS)):
        from difflib import get_close_matches

        hint = "".join(f": did you mean {close}?" for close in get_close_matches(unknown, IDS, n=1))
        raise GpuwatchError(f"there is no finding {unknown!r} to ignore{hint}")
    return ids
