"""A small file beside each recording, with which a report need not read a long run from its start.

It holds the facts that later rows refer to, and for every five minutes: where they begin in the recording, their
totals, and their longest stalls. It is only a cache. Whatever it lacks is worked out from the recording.
"""

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from gpuwatch.recording import folder
from gpuwatch.recording.batches import DTYPES, BatchReader
from gpuwatch.recording.contents import Recording, Table, select
from gpuwatch.recording.facts import AllReduceTiming, Compile, Fact, GpuProcessList
from gpuwatch.recording.format import STACK_SAMPLES, SUMMARY_SECONDS, AnyFact, Batch, Counts

SHORTEST_STALL = 0.25
_STALLS_PER_PERIOD, _MOST_COMPILES = 3, 200


class Summary(msgspec.Struct):
    offset: int = 0  # up to which it covers the recording
    counts: Counts = Counts(0, 0, 0)
    time: float = 0.0
    facts: list[AnyFact] = []
    tables: dict[str, bytes] = {}  # `nodes`, and the tables whose names begin with `past_`
    calls: dict[int, tuple[int, float]] = {}  # count and work, by site
    last_marks: dict[int, tuple[float, int]] = {}  # time and count, by series
    period_starts: bytes = b""  # pairs of float64: a time, and the offset of the first batch after it

    def offset_before(self, time: float) -> int:
        times, offsets = np.frombuffer(self.period_starts).reshape(-1, 2).T
        return int(offsets[max(int(np.searchsorted(times, time)) - 1, 0)]) if len(times) else 0


def save(recording: Path) -> None:
    payload = msgspec.msgpack.encode(summarize(recording))
    folder.replace_file(_path(recording), zlib.crc32(payload).to_bytes(4, "little") + payload, private=True)


def summarize(recording: Path) -> Summary:
    """Summarizes the recording as far as it has been written."""
    summary = _saved(recording)
    reader = BatchReader(recording, summary.offset, summary.counts)
    batches = iter(reader)

    def one_period(first: Batch) -> Iterator[Batch]:
        yield first
        for batch in batches:
            yield batch
            if batch.time - first.time >= SUMMARY_SECONDS:
                return

    for first in batches:
        summary.period_starts += np.array([summary.time, summary.offset], float).tobytes()
        _add(summary, Recording(one_period(first)))
        summary.offset, summary.counts = reader.offset, reader.counts
    return summary


def _path(recording: Path) -> Path:
    return recording.with_suffix(".summary")


def _saved(recording: Path) -> Summary:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        data = _path(recording).read_bytes()
        if zlib.crc32(data[4:]) == int.from_bytes(data[:4], "little"):
            summary = msgspec.msgpack.decode(data[4:], type=Summary)
            if summary.offset <= recording.stat().st_size:  # a copy of a running job may have caught it too early
                return summary
    return Summary()


def _add(summary: Summary, period: Recording) -> None:
    tables, summary.time = period.tables, max(period.last_written, summary.time)
    summary.facts = _lasting([*summary.facts, *(fact for facts in period.facts.values() for fact in facts)])
    counts, works = (np.bincount(tables["calls"]["site"], tables["calls"][column]) for column in ("count", "work"))
    for site in np.flatnonzero(counts).tolist():
        count, work = summary.calls.get(site, (0, 0.0))
        summary.calls[site] = count + int(counts[site]), work + float(works[site])
    marks = tables["marks"]
    for series in np.flatnonzero(np.bincount(marks["series"])).tolist():
        last = np.flatnonzero(marks["series"] == series)[-1]
        summary.last_marks[series] = float(marks["time"][last]), int(marks["count"][last])
    rows = {
        "nodes": list(zip(*tables["nodes"].values(), strict=True)),
        "past_use": list(_use(tables["utilization"], tables["readings"])),
        **_idle_time(tables[STACK_SAMPLES]),
    }
    for name, new in rows.items():
        summary.tables[name] = summary.tables.get(name, b"") + np.array(new, DTYPES[name]).tobytes()


def _lasting(facts: list[Fact]) -> list[Fact]:
    """Keeps the latest version of each fact, and limits the kinds that a long run keeps adding."""
    kept: dict[object, Fact] = {}
    compiles = [fact for fact in facts if isinstance(fact, Compile)]
    for position, fact in enumerate(facts):
        if not isinstance(fact, (AllReduceTiming, Compile)):
            key = fact.nvml_index if isinstance(fact, GpuProcessList) else getattr(fact, "id", (position,))
            kept[type(fact), key] = fact
    return [*kept.values(), *compiles[-_MOST_COMPILES:]]


def _use(utilization: Table, readings: Table) -> Iterator[tuple[float, ...]]:
    for nvml_index in set(readings["nvml_index"].tolist()):
        polled = select(readings, readings["nvml_index"] == nvml_index)
        own = select(utilization, utilization["nvml_index"] == nvml_index)
        percents = (own if len(own["time"]) else polled)["percent"].astype(float)
        memory = np.fmax.reduce(polled["memory"])
        yield polled["time"][0], polled["time"][-1], nvml_index, percents.mean(), percents.min(), memory


def _idle_time(samples: Table) -> dict[str, list[tuple[float, ...]]]:
    """The time in which none of the process's GPUs had anything queued, and the stack that had most of it."""
    times, stacks = samples["time"], samples["stack"][1:]
    idle = ((samples["asked"] > 0) & (samples["asked"] == samples["empty"]))[1:]
    seconds = np.diff(times) * idle
    if not idle.any():
        return {}

    def row(first: int, last: int) -> tuple[float, ...]:
        by_stack = np.bincount(stacks[first:last] + 1, seconds[first:last])
        return times[first], times[last], by_stack.sum(), int(by_stack.argmax()) - 1

    stretches = np.flatnonzero(np.diff(idle, prepend=False, append=False)).reshape(-1, 2)
    lengths = times[stretches[:, 1]] - times[stretches[:, 0]]
    longest = sorted(n for n in np.argsort(-lengths)[:_STALLS_PER_PERIOD] if lengths[n] >= SHORTEST_STALL)
    return {"past_idle": [row(0, len(seconds))], "past_stalls": [row(*stretches[n]) for n in longest]}
