"""All that one process recorded, as facts and columns."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from gpuwatch.recording.batches import DTYPES
from gpuwatch.recording.facts import Fact, ProcessInfo
from gpuwatch.recording.format import Batch

F = TypeVar("F", bound=Fact)
Table = dict[str, np.ndarray]


class Facts(dict[type, list[Any]]):
    """By class, in the order in which they were recorded."""

    def all(self, kind: type[F]) -> list[F]:
        return self.get(kind, [])

    def last(self, kind: type[F]) -> F | None:
        return self[kind][-1] if self.get(kind) else None

    def by_id(self, kind: type[F]) -> dict[int, F]:
        return {fact.id: fact for fact in self.get(kind, [])}


class Recording:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self.facts = Facts()
        data = {name: bytearray() for name in DTYPES}
        sizes: dict[str, list[int]] = {name: [] for name in DTYPES}
        times: dict[str, list[float]] = {name: [] for name in DTYPES}
        self.last_written = 0.0
        self.since: float | None = None  # before this time, only the summary was read
        self.too_large = False  # to be read in full
        for batch in batches:
            self.last_written = max(batch.time, self.last_written)
            for fact in batch.facts:
                self.facts.setdefault(type(fact), []).append(fact)
            for name, rows in batch.tables.items():
                data[name] += rows
                sizes[name].append(len(rows))
                times[name].append(batch.time)
        self.tables = {name: _columns(DTYPES[name], data.pop(name), sizes[name], times[name]) for name in DTYPES}

    @property
    def info(self) -> ProcessInfo:
        return self.facts.all(ProcessInfo)[0]

    def between(self, start: float, end: float) -> Recording:
        """A copy that ends at `end` and has no samples before `start`. Both are seconds since the epoch."""
        part = copy.copy(self)
        part.since, part.last_written = max(start, self.since or start), min(end, self.last_written)
        part.facts = Facts({kind: [f for f in facts if _time_of(f) <= end] for kind, facts in self.facts.items()})
        part.tables = dict(self.tables)
        for name, table in self.tables.items():
            if "time" in table:  # earlier module calls are kept, since they show where each module runs
                is_recent = (table["time"] >= start) | (name == "calls")
                part.tables[name] = select(table, is_recent & (table["time"] <= end))
        return part


def _time_of(fact: Fact) -> float:
    return getattr(fact, "time", None) or getattr(fact, "start", 0.0)


def select(table: Table, rows: np.ndarray) -> Table:
    return {name: values[rows] for name, values in table.items()}


def _columns(dtype: np.dtype, data: bytearray, sizes: list[int], times: list[float]) -> Table:
    rows = np.frombuffer(data, dtype)
    table = {name: rows[name].copy() for name in dtype.names or ()}
    if "time" in table:
        table["time"] = np.repeat(times, np.array(sizes, np.int64) // dtype.itemsize) + table["time"]
    return table
