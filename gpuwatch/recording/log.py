"""All that one process recorded, as facts and columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from gpuwatch.recording.batches import DTYPES
from gpuwatch.recording.facts import Fact, Process
from gpuwatch.recording.format import Batch

F = TypeVar("F", bound=Fact)
Table = dict[str, np.ndarray]


class Log:
    def __init__(self, batches: Iterable[Batch]) -> None:
        self.facts: dict[type, list[Any]] = defaultdict(list)
        data = {name: bytearray() for name in DTYPES}
        sizes: dict[str, list[int]] = {name: [] for name in DTYPES}
        times: dict[str, list[float]] = {name: [] for name in DTYPES}
        self.last_written = 0.0
        self.since: float | None = None  # before this time, only the summary was read
        self.too_large = False  # to be read in full
        for batch in batches:
            self.last_written = max(batch.time, self.last_written)
            for fact in batch.facts:
                self.facts[type(fact)].append(fact)
            for name, rows in batch.tables.items():
                data[name] += rows
                sizes[name].append(len(rows))
                times[name].append(batch.time)
        self.tables = {name: _columns(DTYPES[name], data.pop(name), sizes[name], times[name]) for name in DTYPES}

    @property
    def process(self) -> Process:
        return self.all(Process)[0]

    def all(self, kind: type[F]) -> list[F]:
        return self.facts.get(kind, [])

    def last(self, kind: type[F]) -> F | None:
        facts = self.all(kind)
        return facts[-1] if facts else None

    def by_id(self, kind: type[F]) -> dict[int, F]:
        return {fact.id: fact for fact in self.facts.get(kind, [])}


def select(table: Table, rows: np.ndarray) -> Table:
    return {name: values[rows] for name, values in table.items()}


def _columns(dtype: np.dtype, data: bytearray, sizes: list[int], times: list[float]) -> Table:
    rows = np.frombuffer(data, dtype)
    table = {name: rows[name].copy() for name in dtype.names or ()}
    if "time" in table:
        table["time"] = np.repeat(times, np.array(sizes, np.int64) // dtype.itemsize) + table["time"]
    return table
