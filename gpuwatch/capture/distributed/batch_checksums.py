"""Takes checksums of a rank's first batches, to tell whether ranks train on the same data. It keeps no values."""

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, strided

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import device_of, named_tensors
from gpuwatch.capture.training.data_loaders import LoaderRecord, Loaders
from gpuwatch.recording import sources
from gpuwatch.recording.facts import CPU, BatchChecksum

BATCHES = 4
_SAMPLED_VALUES, _MAX_ITERATORS = 512, 64


class BatchChecksums:
    def __init__(self, recorder: Recorder, loaders: Loaders) -> None:
        self._recorder = recorder
        self._indices: dict[int, list[int]] = {}  # by the iterator's id: indices are sampled before __iter__ returns
        self._taken: Counter[int] = Counter()
        watch_calls(recorder, sources.BATCH_CHECKSUMS, *internals.ITERATOR_RESET.slot, before=self._restarted)
        watch_calls(recorder, sources.BATCH_CHECKSUMS, *internals.ITERATOR_BUILT.slot, before=self._restarted)
        watch_calls(recorder, sources.BATCH_CHECKSUMS, *internals.NEXT_INDICES.slot, after=self._indices_sampled)
        loaders.on_batch = recorder.guard(sources.BATCH_CHECKSUMS, self._yielded)

    def _restarted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(self._indices) > _MAX_ITERATORS:
            self._indices.clear()
        self._indices[id(args[0])] = []

    def _indices_sampled(self, args: tuple[Any, ...], kwargs: dict[str, Any], indices: Any) -> None:
        checksums = self._indices.get(id(args[0]))
        if checksums is not None and len(checksums) < BATCHES:
            plain = [index for index in (indices if type(indices) is list else [indices]) if type(index) is int]
            checksums.append(_checksum(plain))

    def _yielded(self, record: LoaderRecord, iterator: Any, batch: Any) -> None:
        loader = record.fact.id
        number, checksums = self._taken[loader], self._indices.get(id(iterator), [])
        if number < BATCHES and (yielded := internals.batches_yielded(iterator)) <= len(checksums):
            self._taken[loader] += 1
            tensors = named_tensors(dict(batch) if isinstance(batch, Mapping) else batch)
            contents = [_contents(tensor) for _, tensor in tensors]
            indices = checksums[yielded - 1]
            self._recorder.add(BatchChecksum(loader=loader, number=number, indices=indices, contents=contents))


def _contents(tensor: Tensor) -> int | None:
    if device_of(tensor) != CPU or tensor.layout != strided or tensor.is_nested or tensor.numel() < 2:
        return None
    return _checksum(tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_VALUES | 1].tolist())


def _checksum(values: list[Any]) -> int:
    """The result is too short to reveal the values."""
    return zlib.crc32(repr(values).encode()) & 0xFFFF
