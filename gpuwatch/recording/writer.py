"""Appends batches to one process's file."""

from __future__ import annotations

import os
import shutil
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from gpuwatch.recording.facts import Fact, Process
from gpuwatch.recording.folder import SUFFIX, recording_folder
from gpuwatch.recording.format import FRAME, SIGNATURE, TABLES, VERSION, Batch

Row = tuple[float, ...]
_ROWS = {name: struct.Struct("<" + "".join(columns.values())) for name, columns in TABLES.items()}


def frame(payload: bytes) -> bytes:
    sizes = len(payload), zlib.crc32(payload)
    return FRAME.pack(*sizes, zlib.crc32(struct.pack("<II", *sizes))) + payload


class Writer:
    def __init__(self, run: Path, process: Process) -> None:
        self.path = recording_folder(run) / f"{process.role}-{process.pid}-{os.urandom(4).hex()}{SUFFIX}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a forked child holds no bytes to write a second time.
        self._file = self.path.open("x+b", buffering=0)
        self._append(b"%s%d\n" % (SIGNATURE, VERSION))
        self.write(process.started, [process], {})

    def write(self, time: float, facts: Sequence[Fact], rows: Mapping[str, Sequence[Row]]) -> None:
        tables = {name: _pack(name, table, time) for name, table in rows.items() if table}
        self.write_batch(Batch(time, list(facts), tables))

    def write_batch(self, batch: Batch) -> None:
        self._append(frame(msgspec.msgpack.encode(batch)))

    def restore(self) -> bool:
        """Writes the file anew if it was deleted while open, and returns whether it was."""
        if self.path.exists():
            return False
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._file as deleted:
            self._file = self.path.open("x+b", buffering=0)
            deleted.seek(0)
            shutil.copyfileobj(deleted, self._file)
        return True

    def close(self) -> None:
        self._file.close()

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]


def _pack(table: str, rows: Sequence[Row], time: float) -> bytes:
    pack = _ROWS[table].pack
    if "time" in TABLES[table]:
        return b"".join([pack(row[0] - time, *row[1:]) for row in rows])
    return b"".join([pack(*row) for row in rows])
