"""Asks whether each GPU's queue is empty, without ever disturbing a CUDA graph capture."""

import functools
import threading
import weakref
from typing import Any

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.cuda.contexts import CudaContexts
from gpuwatch.capture.cuda.driver import DEFAULT_STREAM, CudaDriver
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.recording import sources
from gpuwatch.recording.format import POLLED_DEVICES

_MAX_SIDE_STREAMS = 4


class StreamPoller:
    def __init__(self, recorder: Recorder, contexts: CudaContexts) -> None:
        self._contexts = contexts
        self._driver: CudaDriver | None = None
        self._side_streams: dict[int, list[int]] = {}
        self._asking = threading.Lock()
        self._captures: list[weakref.ref[Any]] = []  # the graphs that are being captured
        watch = functools.partial(watch_calls, recorder, sources.QUEUE, torch.cuda.CUDAGraph)
        watch("capture_begin", before=self._capture_begins, failed=self._capture_ended)
        watch("capture_end", after=self._capture_ended, failed=self._capture_ended)

    def note_current_streams(self) -> None:
        """Call this on the training thread, because each thread has its own current streams."""
        for index in () if self.is_capturing() else self._contexts.with_context:
            stream, noted = torch.cuda.current_stream(index), self._side_streams.get(index, [])
            if internals.is_pooled_stream(stream) and stream.cuda_stream not in noted:
                self._side_streams[index] = [*noted, stream.cuda_stream][-_MAX_SIDE_STREAMS:]

    def runs_the_model(self, stream: Any) -> bool:
        return stream.cuda_stream in (DEFAULT_STREAM, *self._side_streams.get(stream.device_index, ()))

    def ask(self) -> tuple[int, int]:
        """Returns two sets of bits: the GPUs that were asked, and those with nothing queued."""
        asked = empty = 0
        with self._asking:
            for index in () if self.is_capturing() else self._contexts.with_context:
                if index < POLLED_DEVICES and (is_empty := self._is_empty(index)) is not None:
                    asked |= 1 << index
                    empty |= is_empty << index
        return asked, empty

    def _is_empty(self, index: int) -> bool | None:
        driver = self._driver = self._driver or CudaDriver()
        driver.select(index)
        # Another library may be capturing, and a query of the default stream would end its capture.
        if driver.is_capturing(DEFAULT_STREAM):
            return None
        if not driver.is_empty(DEFAULT_STREAM):
            return False
        side_streams = self._side_streams.get(index, ())
        return all(not driver.is_capturing(each) and driver.is_empty(each) for each in side_streams)

    def is_capturing(self) -> bool:
        return any(graph() is not None for graph in self._captures)

    def _capture_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._captures = [*(graph for graph in self._captures if graph()), weakref.ref(args[0])]
        if self._asking.acquire(timeout=1):  # lets a query in flight end
            self._asking.release()

    def _capture_ended(self, args: tuple[Any, ...], *_: object) -> None:
        """Removes one entry only: a second capture_begin() on a graph fails while the first capture goes on."""
        if (graph := weakref.ref(args[0])) in self._captures:
            self._captures.remove(graph)
