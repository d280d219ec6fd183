"""Asks whether each GPU's queue is empty, without ever disturbing a CUDA graph capture."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

import torch

from gpuwatch.capture.devices import Devices
from gpuwatch.capture.patches import watch_calls
from gpuwatch.capture.recorder import Recorder
from gpuwatch.recording.format import PROBED_DEVICES

PROBE = "the GPU queue"
_RELAXED_CAPTURE_MODE = 2
_BLOCKING_STREAM_CAPTURES = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_MAX_SIDE_STREAMS = 4


class Driver:
    """The two calls that torch does not offer."""

    def __init__(self) -> None:
        # PyDLL keeps the GIL, so the script cannot begin a capture between a check and the query after it.
        self._library = ctypes.PyDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")

    def relax_this_thread(self) -> None:
        """Without this, any query from this thread makes a capture on another thread fail."""
        if code := self._library.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE))):
            raise OSError(f"cuThreadExchangeStreamCaptureMode returned {code}")

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        code = self._library.cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
        return bool(status.value) if code == 0 else code == _BLOCKING_STREAM_CAPTURES or stream != 0


class Queues:
    def __init__(self, recorder: Recorder, devices: Devices) -> None:
        self._devices = devices
        self._driver: Driver | None = None
        self._default: dict[int, Any] = {}
        self._side: dict[int, dict[int, Any]] = {}
        self._asking = threading.Lock()
        self._capturing = False
        self._current: int | None = None
        watch_calls(recorder, PROBE, torch.cuda.CUDAGraph, "capture_begin", before=self._capture_begins)
        watch_calls(recorder, PROBE, torch.cuda.CUDAGraph, "capture_end", at_end=self._capture_ended)

    def note_current_streams(self) -> None:
        """On the training thread, since each thread has its own current streams."""
        for index in () if self._capturing else self._devices.with_context:
            stream = torch.cuda.current_stream(index)
            known = self._side.get(index, {})
            # A stream id that torch did not make, an even one, belongs to code that may destroy it at any time.
            if stream.stream_id % 2 and stream.cuda_stream not in known:
                self._side[index] = dict([*known.items(), (stream.cuda_stream, stream)][-_MAX_SIDE_STREAMS:])

    def ask(self) -> tuple[int, int]:
        """Two sets of bits: the devices that were asked, and those of them with nothing queued."""
        asked = empty = 0
        with self._asking:
            for index in () if self._capturing else self._devices.with_context:
                if index < PROBED_DEVICES and (is_empty := self._is_empty(index)) is not None:
                    asked |= 1 << index
                    empty |= is_empty << index
        return asked, empty

    def _is_empty(self, index: int) -> bool | None:
        if self._driver is None:
            self._driver = Driver()
            self._driver.relax_this_thread()
        # A new thread starts on device 0, where going back after a query could create a context.
        if index != self._current:
            torch.cuda.set_device(index)
            self._current = index
        if self._driver.is_capturing(0):  # a capture that torch did not begin; asking the default stream would end it
            return None
        if index not in self._default:
            self._default[index] = torch.cuda.default_stream(index)
        side = self._side.get(index, {}).items()
        return self._default[index].query() and all(not self._driver.is_capturing(h) and s.query() for h, s in side)

    def _capture_begins(self, *_: object) -> None:
        self._capturing = True
        if self._asking.acquire(timeout=1):  # lets a query in flight end
            self._asking.release()

    def _capture_ended(self) -> None:
        self._capturing = False
