"""Counts the bytes that tagged storages hold on each device."""

import os
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from . import driver

TOTAL_BYTES = 16 << 30
_BLOCK_BYTES = 512  # the CUDA allocator rounds every request up to this

_BYTE_COUNTERS = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_OTHER_COUNTERS = ("allocation", "active", "segment", "inactive_split", "inactive_split_bytes")


@dataclass
class Usage:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def __post_init__(self) -> None:
        self.lock = threading.RLock()  # re-entrant, since the garbage collector can free a storage at any moment

    def add(self, size: int) -> None:
        with self.lock:
            self.current += size
            if size > 0:
                self.allocated += size
                self.peak = max(self.peak, self.current)
            else:
                self.freed -= size

    def as_dict(self) -> dict[str, int]:
        return {"current": self.current, "peak": self.peak, "allocated": self.allocated, "freed": self.freed}


_usages: defaultdict[int, Usage] = defaultdict(Usage)


class Allocation:
    """A storage's place on a device. It lives in the storage's __dict__, so it dies when the memory is freed."""

    __slots__ = ("index", "size", "usage")

    def __init__(self, index: int) -> None:
        self.index, self.usage, self.size = index, _usages[index], 0

    def resize(self, requested: int) -> None:
        size = -(-requested // _BLOCK_BYTES) * _BLOCK_BYTES
        if size != self.size:
            self.usage.add(size - self.size)
            self.size = size

    def __del__(self) -> None:
        self.usage.add(-self.size)


def stats(index: int) -> dict[str, Any]:
    """Every key that `torch.cuda.memory_summary` reads. There is no cache, so reserved equals allocated."""
    used, zero = _usages[driver.check_index(index)], Usage()

    def pools(usage: Usage) -> dict[str, dict[str, int]]:
        return {"all": usage.as_dict(), "large_pool": usage.as_dict(), "small_pool": zero.as_dict()}

    return {
        **{name: pools(used) for name in _BYTE_COUNTERS},
        **{name: pools(zero) for name in _OTHER_COUNTERS},
        "oversize_allocations": zero.as_dict(),
        "oversize_segments": zero.as_dict(),
        "num_alloc_retries": 0,
        "num_ooms": 0,
    }


def free_and_total(index: int) -> tuple[int, int]:
    return max(0, TOTAL_BYTES - _usages[driver.ensure_context(index)].current), TOTAL_BYTES


def reset_peak(index: int) -> None:
    usage = _usages[driver.check_index(index)]
    usage.peak = usage.current


def reset_totals(index: int) -> None:
    usage = _usages[driver.check_index(index)]
    usage.allocated = usage.freed = 0


def _renew_locks() -> None:
    """A thread that held one during a fork does not exist in the child, which still frees inherited storages."""
    for usage in _usages.values():
        usage.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
