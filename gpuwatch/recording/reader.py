"""Reads a run's files, whole or torn. It runs nothing from them and opens no file that they name."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from gpuwatch.errors import GpuwatchError
from gpuwatch.recording.facts import NONE, Fact, Frame, Missing, Module, Process, Site
from gpuwatch.recording.folder import SUFFIX
from gpuwatch.recording.format import FRAME, MAX_BATCH_BYTES, MAX_RUN_BYTES, SIGNATURE, TABLES, VERSION, Batch

F = TypeVar("F", bound=Fact)
Table = dict[str, np.ndarray]

_DTYPES = {name: np.dtype([(key, "<" + code) for key, code in columns.items()]) for name, columns in TABLES.items()}
_decode = msgspec.msgpack.Decoder(Batch).decode


class Log:
    """All that one process recorded."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._facts: dict[type, list[Any]] = defaultdict(list)
        data = {name: bytearray() for name in TABLES}
        sizes: dict[str, list[int]] = {name: [] for name in TABLES}
        times: dict[str, list[float]] = {name: [] for name in TABLES}
        self.last_written = 0.0
        for batch in batches:
            self.last_written = batch.time
            for fact in batch.facts:
                self._facts[type(fact)].append(fact)
            for name, rows in batch.tables.items():
                data[name] += rows
                sizes[name].append(len(rows))
                times[name].append(batch.time)
        self.tables = {name: _columns(_DTYPES[name], data.pop(name), sizes[name], times[name]) for name in TABLES}

    @property
    def process(self) -> Process:
        return self.all(Process)[0]

    def all(self, kind: type[F]) -> list[F]:
        return self._facts.get(kind, [])

    def last(self, kind: type[F]) -> F | None:
        facts = self.all(kind)
        return facts[-1] if facts else None

    def by_id(self, kind: type[F]) -> dict[int, F]:
        return {fact.id: fact for fact in self._facts.get(kind, [])}


def read_run(run: Path) -> list[Log]:
    """Every process under `run`, oldest first. Folders that were copied into it count too."""
    if not run.is_dir():
        raise GpuwatchError(f"{run} is not a run's folder" if run.exists() else f"no such run: {run}")
    # A file's name is unique, so a second file of that name is a copy, perhaps an earlier one.
    found = sorted((path.stat().st_size, path) for path in run.rglob(f"*{SUFFIX}") if _is_plain_file(path))
    files = {path.name: (size, path) for size, path in found}.values()
    total = sum(size for size, _ in files)
    if total > MAX_RUN_BYTES:
        raise GpuwatchError(f"{run} holds {total / 2**30:.1f} GiB; the limit is {MAX_RUN_BYTES >> 30} GiB for one run")
    logs = [log for log in (read_file(path) for _, path in files) if log.all(Process)]
    if not logs:
        raise GpuwatchError(f"{run} holds no recording")
    return sorted(logs, key=lambda log: log.process.started)


def read_file(path: Path) -> Log:
    try:
        return _checked(Log(_batches(path)))
    except OSError as error:
        raise GpuwatchError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, KeyError, ValueError) as error:
        raise GpuwatchError(f"{path} is damaged: {error}") from None


def _checked(log: Log) -> Log:
    nodes, probes = log.tables["nodes"], log.tables["probes"]
    references = (
        (nodes["parent"], np.arange(len(nodes["parent"]))),
        (nodes["frame"], len(log.all(Frame))),
        (probes["stack"], len(nodes["parent"])),
        (probes["module"], max(log.by_id(Module), default=NONE) + 1),
        (log.tables["calls"]["site"], max(log.by_id(Site), default=NONE) + 1),
    )
    if any((ids >= limit).any() or ids.min(initial=0) < NONE for ids, limit in references):
        raise ValueError("a row refers to something that is not in the file")
    return log


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _batches(path: Path) -> Iterator[Batch]:
    with path.open("rb") as file:
        line = file.readline(64)
        if SIGNATURE.startswith(line.rstrip(b"0123456789")):  # torn inside its first line
            return
        if not line.startswith(SIGNATURE):
            raise GpuwatchError(f"{path} is not a gpuwatch recording")
        version = int(line.removeprefix(SIGNATURE))
        if version > VERSION:
            raise GpuwatchError(f"{path} is in format {version} and this gpuwatch reads up to {VERSION}: upgrade it")
        while len(header := file.read(FRAME.size)) == FRAME.size:
            size, checksum, header_checksum = FRAME.unpack(header)
            sound = zlib.crc32(header[:8]) == header_checksum
            if sound and size > MAX_BATCH_BYTES:
                raise GpuwatchError(f"{path} holds a batch over the limit of {MAX_BATCH_BYTES >> 20} MiB")
            payload = file.read(size) if sound else b""
            if sound and len(payload) < size:
                return
            if not sound or zlib.crc32(payload) != checksum:
                position = file.tell()
                # After a power cut, a file system may fill the unwritten tail with zeros.
                if not any((header + payload)[-4:]) and not any(file.read(MAX_BATCH_BYTES)):
                    return
                raise ValueError(f"wrong checksum before byte {position}")
            yield _from_format_1(_decode(payload)) if version == 1 else _decode(payload)


def _from_format_1(batch: Batch) -> Batch:
    """Format 1 said only in words that a source had failed."""
    for fact in batch.facts:
        if isinstance(fact, Missing):
            fact.failed = fact.why.startswith("it failed ")
    return batch


def _columns(dtype: np.dtype, data: bytearray, sizes: list[int], times: list[float]) -> Table:
    rows = np.frombuffer(data, dtype)
    table = {name: rows[name].copy() for name in dtype.names or ()}
    if "time" in table:
        table["time"] = np.repeat(times, np.array(sizes, np.int64) // dtype.itemsize) + table["time"]
    return table
