"""Appends batches to one process's file. A disk that fills up for a while loses at most some samples."""

import contextlib
import os
import struct
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from gpuwatch.recording.facts import Fact, Frame, ProcessInfo
from gpuwatch.recording.folder import SUFFIX, make_recording_folder, open_descriptor
from gpuwatch.recording.format import FIRST_LINE, FRAME, SUMMARY_SECONDS, TABLES, TRANSIENT_FACTS, Batch, Counts

Row = tuple[float, ...]
_ROWS = {name: struct.Struct("<" + "".join(columns.values())) for name, columns in TABLES.items()}
_MOST_UNWRITTEN_BYTES = 16 << 20  # some hours of samples


def frame(payload: bytes) -> bytes:
    sizes = len(payload), zlib.crc32(payload)
    return FRAME.pack(*sizes, zlib.crc32(struct.pack("<II", *sizes))) + payload


class Writer:
    def __init__(self, run: Path, process: ProcessInfo) -> None:
        self._run = run
        self.path = make_recording_folder(run) / f"{process.role}-{process.pid}-{os.urandom(4).hex()}{SUFFIX}"
        self._descriptor = -1
        self._open(os.O_CREAT | os.O_EXCL)
        self._unwritten, self.unwritten_bytes = deque([FIRST_LINE]), len(FIRST_LINE)
        self._frames = self._nodes = self._facts = 0
        self._with_ids: set[tuple[type, int]] = set()
        self._summarized = process.started
        self.save_summary: Callable[[Path], None] | None = None  # without it, the reader makes the summary itself
        self.error: OSError | None = None  # of the latest write
        self.write(process.started, [process], {})

    def write(self, time: float, facts: Sequence[Fact], rows: Mapping[str, Sequence[Row]]) -> None:
        tables = {name: _pack(name, table, time) for name, table in rows.items() if table}
        self.write_batch(Batch(time, list(facts), tables))

    def write_batch(self, batch: Batch) -> None:
        """What the disk does not take now is written before the next batch."""
        batch.before = Counts(self._frames, self._nodes, self._facts)
        self._count(batch)
        batch.new_facts = self._facts - batch.before.facts
        if self.unwritten_bytes > _MOST_UNWRITTEN_BYTES:  # all else refers to the definitions, so those are kept
            batch.tables = {name: rows for name, rows in batch.tables.items() if name == "nodes"}
        if self.unwritten_bytes <= _MOST_UNWRITTEN_BYTES or batch.before != (self._frames, self._nodes, self._facts):
            self._unwritten.append(frame(msgspec.msgpack.encode(batch)))
            self.unwritten_bytes += len(self._unwritten[-1])
        try:
            self._append()
            self.error = None
        except OSError as error:
            self.error = error.with_traceback(None)
        if self.save_summary and not self.error and batch.time - self._summarized >= SUMMARY_SECONDS:
            self._summarized = batch.time
            with contextlib.suppress(Exception):  # it is only a cache
                self.save_summary(self.path)

    def restore(self) -> bool:
        """Writes the file anew if it was deleted while open, and returns whether it was."""
        if self.path.exists() or not self._is_still_ours():
            return False
        make_recording_folder(self._run)
        with open(self._descriptor, "rb") as deleted:
            self._open(os.O_CREAT | os.O_EXCL)
            deleted.seek(0)
            while data := deleted.read(1 << 20):
                self._unwritten.append(data)
                self._append()
        return True

    def close(self) -> None:
        if self._is_still_ours():
            os.close(self._descriptor)
        self._descriptor = -1

    def _count(self, batch: Batch) -> None:
        self._nodes += len(batch.tables.get("nodes", b"")) // _ROWS["nodes"].size
        for fact in batch.facts:
            key = type(fact), getattr(fact, "id", -1)
            self._frames += isinstance(fact, Frame)
            self._facts += key not in self._with_ids and not isinstance(fact, TRANSIENT_FACTS)
            if hasattr(fact, "id"):
                self._with_ids.add(key)

    def _open(self, flags: int) -> None:
        self._descriptor = open_descriptor(self.path, flags | os.O_RDWR | os.O_APPEND)
        self._identity = os.fstat(self._descriptor)

    def _is_still_ours(self) -> bool:
        """A script that closes all descriptors, as a daemon does, may have a file of its own under this number."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self._identity)
        except OSError:
            return False

    def _append(self) -> None:
        if not self._is_still_ours():
            self._open(0)
        while self._unwritten:
            written = os.write(self._descriptor, self._unwritten[0])
            self.unwritten_bytes = max(self.unwritten_bytes - written, 0)
            if rest := self._unwritten.popleft()[written:]:
                self._unwritten.appendleft(rest)


def _pack(table: str, rows: Sequence[Row], time: float) -> bytes:
    pack = _ROWS[table].pack
    if "time" in TABLES[table]:
        return b"".join([pack(row[0] - time, *row[1:]) for row in rows])
    return b"".join([pack(*row) for row in rows])
