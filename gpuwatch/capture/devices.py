"""Records CUDA's devices, their contexts and their tensors' memory, once the script has started CUDA."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.capture.process import now
from gpuwatch.capture.recorder import Recorder
from gpuwatch.recording.facts import NONE, Context, Device

PROBE = "CUDA devices"
_core: Any = torch._C


class Devices:
    """Asks nothing that would create a context."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._lock = threading.RLock()
        self._count = 0
        self.with_context: list[int] = []
        self.find_contexts()
        # Apart from the rest, since a pluggable allocator has no statistics.
        recorder.poll("tensors' memory", self._poll_memory)

    def find_contexts(self, blame: Callable[[], int] = lambda: NONE) -> None:
        """`blame` gives the stack that made a context, if one is new."""
        if not self._count and torch.cuda.is_initialized():
            self._describe()
        for index in range(self._count):
            if index not in self.with_context and _core._cuda_hasPrimaryContext(index):
                self.context_made(index, blame())

    def context_made(self, index: int, stack: int) -> None:
        with self._lock:
            if index not in self.with_context:
                self.with_context.append(index)
                self._recorder.add(Context(time=now(), device=index, stack=stack))

    def _describe(self) -> None:
        # CUDA's own count: torch.cuda.device_count() may have read a mask that was changed too late.
        count = min(_core._cuda_getDeviceCount(), torch.cuda.device_count())
        for index in range(count):
            card = torch.cuda.get_device_properties(index)
            self._recorder.add(Device(id=index, uuid=f"GPU-{card.uuid}", name=card.name, memory=card.total_memory))
        self._count = count

    def _poll_memory(self) -> None:
        if self._recorder.closing:
            self.find_contexts()
        for index in self.with_context:
            if allocated := torch.cuda.memory_stats_as_nested_dict(index).get("allocated_bytes"):
                current, peak = (allocated["all"][key] / 2**20 for key in ("current", "peak"))
                self._recorder.rows["tensors"].append((now(), index, current, peak))
