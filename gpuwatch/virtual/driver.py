"""What the CUDA driver knows: the visible GPUs, their contexts, and each thread's current device."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.device_mask import VISIBLE_DEVICES, virtual_uuid, visible_gpus

#: The index of anything that is on no virtual GPU: the CPU, and also the meta device.
HOST = -1


class _ThreadState(threading.local):
    device = 0


_thread = _ThreadState()
_gpu_count = 0
_frozen_gpus: list[int] | None = None
_contexts: dict[int, object] = {}
_listeners: list[Callable[[int], None]] = []
_in_bad_fork = False


def install(count: int, listeners: list[Callable[[int], None]]) -> None:
    global _gpu_count, _listeners
    if _gpu_count:
        raise RuntimeError("virtual GPUs are already installed in this process")
    _gpu_count, _listeners = count, listeners
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    global _in_bad_fork
    _in_bad_fork = _frozen_gpus is not None  # as on CUDA, is_available() in the parent is enough
    _contexts.clear()


def in_bad_fork() -> bool:
    return _in_bad_fork


def gpus_selected_now() -> list[int]:
    """NVML-based queries follow the current value of CUDA_VISIBLE_DEVICES."""
    return visible_gpus(os.environ.get(VISIBLE_DEVICES), [virtual_uuid(gpu) for gpu in range(_gpu_count)])


def gpus() -> list[int]:
    """CUDA keeps the GPUs that CUDA_VISIBLE_DEVICES selected at the first call."""
    global _frozen_gpus
    if _frozen_gpus is None:
        _frozen_gpus = gpus_selected_now()
    return _frozen_gpus


def check_index(index: int) -> int:
    torch.cuda._lazy_init()
    if not 0 <= index < len(gpus()):
        raise getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: invalid device ordinal")
    return index


def resolve(device: Any) -> int:
    """Returns the index of a device, given in any form, or HOST."""
    if isinstance(device, int):
        return check_index(device)
    device = torch.device(device)
    if device.type != "cuda":
        return HOST
    return check_index(_thread.device if device.index is None else device.index)


def resolve_gpu(device: Any = None) -> int:
    """The index of a device that has to be a GPU; by default the current one."""
    index = resolve("cuda" if device is None else device)
    if index == HOST:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return index


def label(index: int) -> str:
    return "cpu" if index == HOST else f"cuda:{index}"


def has_context(index: int) -> bool:
    return index in _contexts


def ensure_context(index: int) -> int:
    if index in _contexts:
        return index
    if _in_bad_fork:
        raise RuntimeError("CUDA error: initialization error")
    check_index(index)
    claim = object()
    if _contexts.setdefault(index, claim) is claim:  # atomic, so that only one of two racing threads reports it
        for listener in _listeners:
            listener(index)
    return index


def ensure_any_context() -> None:
    """Pinning memory borrows a context from any device, and creates one only if there is none."""
    if not _contexts:
        ensure_context(resolve_gpu())


def current_device() -> int:
    torch.cuda._lazy_init()
    return _thread.device


def set_device(index: int) -> None:
    if index >= 0:
        _thread.device = ensure_context(check_index(index))  # cudaSetDevice creates the context since CUDA 12


def exchange_device(index: int) -> int:
    """Enters a device guard."""
    if index < 0:
        return -1
    previous = current_device()
    if index != previous:
        set_device(index)
    return previous


def restore_device(index: int) -> int:
    """Leaves a device guard, which torch takes care to do without creating a context."""
    if index < 0:
        return -1
    previous, _thread.device = _thread.device, check_index(index)
    return previous
