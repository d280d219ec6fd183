"""Records how much memory the tensors on each GPU take, by the caching allocator's own count.

Only the script's threads read it. The read takes the allocator's lock while it holds the GIL, and an allocator that
calls Python takes the two in the other order. So a background thread could deadlock with the script.
"""

import torch

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.cuda.contexts import CudaContexts
from gpuwatch.recording import sources


class TensorMemory:
    def __init__(self, recorder: Recorder, contexts: CudaContexts) -> None:
        self._recorder, self._contexts = recorder, contexts
        self._due = True
        self._read = recorder.guard(sources.TENSOR_MEMORY, self._read_all)
        recorder.poll(sources.TENSOR_MEMORY, self._tick)

    def read_if_due(self) -> None:
        if self._due:
            self._due = False
            self._read()

    def _tick(self) -> None:
        self._due = True
        if self._recorder.is_last_flush:  # which the script's own thread makes
            self.read_if_due()

    def _read_all(self) -> None:
        for index in self._contexts.with_context:
            try:
                allocated = torch.cuda.memory_stats_as_nested_dict(index).get("allocated_bytes")
            except RuntimeError:  # a pluggable allocator keeps no statistics
                return
            if allocated:
                current, peak = (allocated["all"][key] / 2**20 for key in ("current", "peak"))
                self._recorder.rows["tensors"].append((now(), index, current, peak))
