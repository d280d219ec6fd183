"""The layout of a recording's file: a version line, then framed batches. docs/formats.md describes it."""

import struct
from typing import TYPE_CHECKING, NamedTuple, Union

from msgspec import Struct

from gpuwatch.recording.facts import AllReduceTiming, Fact, GpuProcessList

VERSION = 2
SIGNATURE = b"gpuwatch recording "
FIRST_LINE = b"%s%d\n" % (SIGNATURE, VERSION)
MAX_BATCH_BYTES = 64 << 20
SUMMARY_SECONDS = 300
TRANSIENT_FACTS = (GpuProcessList, AllReduceTiming)  # a verdict does not depend on any one of these

# Length of the batch, its CRC-32, and the CRC-32 of those two: a damaged length must not pass for a torn tail.
FRAME = struct.Struct("<III")

STACK_SAMPLES = "probes"  # the name that this table has on disk

# Rows of fixed width, so that a day of them loads in one call. The codes mean the same to struct and to numpy.
# `time` is stored relative to the batch's. NaN, or the highest value of an unsigned code, means not measured.
TABLES: dict[str, dict[str, str]] = {
    "nodes": {"parent": "i", "frame": "i"},
    STACK_SAMPLES: {"time": "f", "late": "f", "stack": "i", "module": "i", "asked": "H", "empty": "H", "flags": "B"},
    "marks": {"time": "f", "series": "H", "count": "I"},
    "calls": {"time": "f", "site": "I", "count": "I", "work": "f"},
    # The busiest other thread at the time of a stack sample, and the cores that it and the training thread used.
    "threads": {"time": "f", "stack": "i", "cores": "e", "own_cores": "e"},
    "transfers": {"time": "f", "transfer": "H", "count": "I", "bytes": "f", "seconds": "f"},
    # `time` is when the wait ended on the GPU. Not all are timed, so each stands for `weight` of them.
    "collective_times": {"time": "f", "kind": "H", "number": "I", "seconds": "f", "weight": "f", "stack": "i"},
    "collections": {"time": "f", "seconds": "f"},
    "cpu": {
        "time": "f",
        "own": "f",
        "workers": "H",
        "worker_cores": "f",
        "workers_runnable": "H",
        "workers_on_disk": "H",
        "worker_read": "f",
    },
    "background": {"time": "f", "children_cores": "f", "bytes_per_second": "f"},
    "resident": {"time": "f", "mib": "f"},
    "host_memory": {"time": "f", "used": "f", "limit": "f", "kills": "f"},
    "tensors": {"time": "f", "device": "B", "allocated": "f", "peak": "f"},
    "utilization": {"time": "f", "nvml_index": "B", "percent": "B"},
    "use_by_process": {"time": "f", "nvml_index": "B", "pid": "I", "percent": "B"},
    "readings": {
        "time": "f",
        "nvml_index": "B",
        "percent": "e",
        "memory": "f",
        "power": "e",
        "clock": "e",
        "reasons": "H",
        "sm_activity": "e",
    },
    # Only a summary has these, with a row for each five minutes or for each stall.
    "past_use": {"start": "d", "end": "d", "nvml_index": "B", "mean": "f", "lowest": "f", "memory": "f"},
    "past_idle": {"start": "d", "end": "d", "seconds": "f", "stack": "i"},
    "past_stalls": {"start": "d", "end": "d", "seconds": "f", "stack": "i"},
}
POLLED_DEVICES = 16  # the bits of `asked` and `empty`
UNKNOWN_REASONS = 0xFFFF

# The bits of a sample's `flags`.
ANOMALY_DETECTION = 1
ANOTHER_THREAD_SAVES = 2  # only in recordings that have no `threads` table
DRIVER_BLOCKS = 4  # a query of the queue had not returned, so the script was blocked inside the driver
COUNTING_TRANSFERS = 8
AFTER_TRANSFER = 16  # a copy or a read had blocked the host within the last millisecond

if TYPE_CHECKING:
    AnyFact = Fact
else:
    AnyFact = Union[tuple(Fact.__subclasses__())]  # noqa: UP007


class Counts(NamedTuple):
    frames: int
    nodes: int
    facts: int  # without the transient ones, and without those that only update another


class Batch(Struct, array_like=True, gc=False):
    time: float
    facts: list[AnyFact]
    tables: dict[str, bytes]
    # These two tell a reader what it has lost with a damaged batch. Format 1 lacks them.
    before: Counts | None = None
    new_facts: int = 0
