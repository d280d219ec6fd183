"""Reads one file batch by batch. It skips what is damaged, and the kinds of fact and table that it does not know."""

import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Fact, Frame, Missing
from gpuwatch.recording.format import FIRST_LINE, FRAME, MAX_BATCH_BYTES, SIGNATURE, TABLES, AnyFact, Batch, Counts
from gpuwatch.recording.migrations import from_format_1

DTYPES = {name: np.dtype([(key, "<" + code) for key, code in columns.items()]) for name, columns in TABLES.items()}
_SEARCH_BYTES = 1 << 16
_FIRST_MINUTES_BYTES = 1 << 19  # in which nearly all facts are written
_BATCH_START = re.compile(rb"[\x93-\x9f]\xcb")
LOST_FRAME = Frame(file="(lost)", line=0, function="(lost)")
_LOST_NODE = np.array([(NONE, NONE)], DTYPES["nodes"]).tobytes()


class _LooseBatch(msgspec.Struct, array_like=True):
    time: float
    facts: list[msgspec.Raw]
    tables: dict[str, bytes]
    before: Counts | None = None
    new_facts: int = 0


class _Tagged(msgspec.Struct):
    type: str


_decode, _decode_fact = msgspec.msgpack.Decoder(Batch).decode, msgspec.msgpack.Decoder(AnyFact).decode
_KNOWN_TAGS = {kind.__struct_config__.tag for kind in Fact.__subclasses__()}


def version_of(path: Path) -> int | None:
    """None if the first line is torn or damaged."""
    with path.open("rb") as file:
        line = file.readline(64)
    number = line.removeprefix(SIGNATURE)
    return int(number) if number != line and number.endswith(b"\n") and number.strip().isdigit() else None


class BatchReader:
    """`offset` and `counts` say how far it has read, so that another reader can go on from there."""

    def __init__(self, path: Path, offset: int = 0, counts: Counts | None = None) -> None:
        self._path = path
        self.offset, self.counts = offset or len(FIRST_LINE), counts or Counts(0, 0, 0)
        self._skipped = 0  # bytes since the latest sound batch
        self._trusts_definitions = True

    def __iter__(self) -> Iterator[Batch]:
        with self._path.open("rb") as file:
            file.seek(self.offset)
            for payload in self._payloads(file):
                try:
                    batch = _decode_known(payload)
                except (msgspec.DecodeError, ValueError):
                    self._skipped += len(payload)
                    continue
                if self._skipped or not self._trusts_definitions:
                    self._bridge_the_gap(batch)
                self.offset = file.tell()
                if "nodes" in batch.tables or batch.facts:
                    self._count(batch)
                elif batch.before:
                    self.counts = batch.before
                yield from_format_1(batch) if batch.before is None and batch.facts else batch
        if self._skipped:
            # No later batch says what these held. Late in a run, that is seldom more than samples.
            yield Batch(0.0, [self._damage(self._skipped > self.offset / 4, "at its end")], {})

    def _count(self, batch: Batch) -> None:
        frames = sum(isinstance(fact, Frame) for fact in batch.facts)
        nodes = len(batch.tables.get("nodes", b"")) // DTYPES["nodes"].itemsize
        facts = (batch.before.facts if batch.before else 0) + batch.new_facts
        self.counts = Counts(self.counts.frames + frames, self.counts.nodes + nodes, facts)

    def _bridge_the_gap(self, batch: Batch) -> None:
        """Frames and nodes are numbered by their position, so those that were lost must keep their places."""
        if batch.before is None:  # format 1 does not say how many there were, so no later number can be trusted
            lost_facts, self._trusts_definitions = self.offset < _FIRST_MINUTES_BYTES, False
            batch.facts = [fact for fact in batch.facts if not isinstance(fact, Frame)]
            batch.tables.pop("nodes", None)
        else:
            lost_facts = batch.before.facts > self.counts.facts
            lost_frames, lost_nodes = (
                np.clip(new - old, 0, 1 << 20) for new, old in zip(batch.before[:2], self.counts[:2], strict=True)
            )
            batch.facts[:0] = [LOST_FRAME] * lost_frames
            batch.tables["nodes"] = _LOST_NODE * lost_nodes + batch.tables.get("nodes", b"")
        if self._skipped:
            batch.facts.append(self._damage(lost_facts, f"from byte {self.offset:,} on"))
        self._skipped = 0

    def _damage(self, lost_facts: bool, where: str) -> Missing:
        why = f"{self._skipped:,} bytes of {self._path.name} are damaged {where}, and were skipped"
        return Missing(what=sources.DAMAGED, why=why, failed=lost_facts)

    def _payloads(self, file: BinaryIO) -> Iterator[bytes]:
        while len(header := file.read(FRAME.size)) == FRAME.size:
            size, checksum, header_checksum = FRAME.unpack(header)
            if zlib.crc32(header[:8]) != header_checksum or size > MAX_BATCH_BYTES:
                self._find_next_header(file)
            elif len(payload := file.read(size)) < size:
                return  # it is still being written, or its process was killed
            elif zlib.crc32(payload) == checksum:
                yield payload
            elif _is_torn(payload, file):
                return
            else:
                self._skipped += FRAME.size + size

    def _find_next_header(self, file: BinaryIO) -> None:
        position = file.tell() - FRAME.size + 1
        while True:
            file.seek(position)
            data = file.read(_SEARCH_BYTES + FRAME.size)
            # A batch is an array that begins with a float, so only these places need a checksum.
            starts = (match.start() - FRAME.size for match in _BATCH_START.finditer(data, FRAME.size))
            found = next((n for n in starts if zlib.crc32(data[n : n + 8]) == FRAME.unpack_from(data, n)[2]), None)
            self._skipped += len(data[: _SEARCH_BYTES - 1 if found is None else found + 1].rstrip(b"\0"))
            if found is not None or len(data) < _SEARCH_BYTES:
                file.seek(position + (len(data) if found is None else found))
                return
            position += _SEARCH_BYTES - 1


def _is_torn(payload: bytes, file: BinaryIO) -> bool:
    """After a power cut, a file system may fill the unwritten tail with zeros. That is no damage."""
    position, rest = file.tell(), file.read(_SEARCH_BYTES)
    file.seek(position)
    return len(rest) < _SEARCH_BYTES and not any(rest) and (payload + rest).endswith(bytes(8))


def _decode_known(payload: bytes) -> Batch:
    try:
        batch = _decode(payload)
    except msgspec.ValidationError:
        loose = msgspec.msgpack.decode(payload, type=_LooseBatch)
        known = (each for each in loose.facts if msgspec.msgpack.decode(each, type=_Tagged).type in _KNOWN_TAGS)
        batch = Batch(loose.time, list(map(_decode_fact, known)), loose.tables, loose.before, loose.new_facts)
    if not batch.tables.keys() <= DTYPES.keys():
        batch.tables = {name: rows for name, rows in batch.tables.items() if name in DTYPES}
    for name, rows in batch.tables.items():
        if len(rows) % DTYPES[name].itemsize:
            raise ValueError(f"a row of {name} is cut short")
    return batch
