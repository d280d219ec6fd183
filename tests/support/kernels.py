"""For scripts on the simulated GPUs: kernels of a known length."""

import ctypes
from collections import deque

import torch

_ends = deque()


def kernel(seconds):
    """Queues one on the current stream. As a loop that logs its loss does, it stays at most two kernels ahead."""
    if len(_ends) == 2:
        _ends.popleft().synchronize()
    stream = torch.cuda.current_stream()
    ctypes.CDLL("libcuda.so.1").simLaunchKernel(ctypes.c_void_p(stream.cuda_stream), ctypes.c_double(seconds))
    _ends.append(stream.record_event())
