"""The CUDA driver, for one background thread.

torch's own `stream.query()` keeps the GIL. A query can block behind another thread's call, and with the GIL it would
then freeze the script and the recording. These calls release the GIL, with one exception that `is_capturing` explains.
"""

import os
import sys
from ctypes import CDLL, PyDLL, byref, c_int, c_void_p

DEFAULT_STREAM = 0
_RELAXED_CAPTURE_MODE = 2
_CAPTURING_LIBRARIES = ("cupy", "warp", "cuda.core", "pycuda", "numba.cuda", "tensorrt")
_NOT_READY = 600
_BLOCKING_STREAM_CAPTURES = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT


class CudaDriver:
    def __init__(self) -> None:
        name = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
        self._without_gil, self._with_gil = CDLL(name), PyDLL(name)
        self._contexts: dict[int, c_void_p] = {}
        self._selected: int | None = None
        # Without this, any query from this thread makes a capture on another thread fail.
        self._call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE_MODE)))

    def select(self, index: int) -> None:
        """The device must already have a context, or this would create one. torch never destroys it."""
        if index not in self._contexts:
            device, context = c_int(), c_void_p()
            self._call("cuDeviceGet", byref(device), index)
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            self._contexts[index] = context
        if index != self._selected:
            self._call("cuCtxSetCurrent", self._contexts[index])
            self._selected = index

    def is_capturing(self, stream: int) -> bool:
        """The script could begin a capture between this check and the query after it, unless the check keeps the GIL.

        torch's own captures are seen beforehand. So it keeps the GIL only in a process that may begin others.
        """
        others_may_capture = any(name in sys.modules for name in _CAPTURING_LIBRARIES)
        library, status = self._with_gil if others_may_capture else self._without_gil, c_int()
        code = library.cuStreamIsCapturing(c_void_p(stream), byref(status))
        return bool(status.value) if code == 0 else code == _BLOCKING_STREAM_CAPTURES or stream != DEFAULT_STREAM

    def is_empty(self, stream: int) -> bool:
        return self._call("cuStreamQuery", c_void_p(stream), allowed=_NOT_READY) == 0

    def _call(self, name: str, *arguments: object, allowed: int = 0) -> int:
        code = getattr(self._without_gil, name)(*arguments)
        if code not in (0, allowed):
            raise OSError(f"{name} returned CUDA error {code}")
        return code
