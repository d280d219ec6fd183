"""The ids of the findings. They are public: findings.json, --ignore and the docs use them."""

from collections.abc import Iterable

from gpuwatch.errors import GpuwatchError
from gpuwatch.recording import sources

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
    "killed",
)


_WHERE_IT_RAN = (sources.DAMAGED, sources.MODULES, sources.MODULE_COUNTS, sources.WRAPPERS, sources.DEVICES)
_NEEDS = {
    **dict.fromkeys((*PLACEMENT, "gather-imbalance", "stray-context"), _WHERE_IT_RAN),
    **dict.fromkeys(("cuda-unavailable", "mask-too-late"), (sources.DEVICES, sources.CUDA_SETTINGS)),
    **dict.fromkeys(("input-starved", "worker-respawn", "cpu-limited"), (sources.LOADERS, sources.CPU_USE)),
    "other-process": (sources.DEVICES,),
    "launch-bound": (sources.MODULES,),
    "ranks-same-data": (*_WHERE_IT_RAN, sources.COLLECTIVES),
    "gradients-not-synced": (*_WHERE_IT_RAN, sources.COLLECTIVES, sources.GRADIENT_SYNC),
    "straggler": (sources.COLLECTIVES,),
    "communication-bound": (sources.COLLECTIVES,),
}


def needs(id: str) -> tuple[str, ...]:
    """The sources without which a finding could be wrong, since it rests on what they did not see."""
    return (sources.CAPTURE, *_NEEDS.get(id, ()))


def known_ids(names: Iterable[str]) -> frozenset[str]:
    """Each name may be several ids with commas between them."""
    ids = frozenset(part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(","))
    for unknown in sorted(ids - set(IDS)):
        from difflib import get_close_matches

        hint = "".join(f": did you mean {close}?" for close in get_close_matches(unknown, IDS, n=1))
        raise GpuwatchError(f"there is no finding {unknown!r} to ignore{hint}")
    return ids
