"""Virtual GPUs: an unmodified CUDA script runs on the CPU while its tensors report cuda:0 to cuda:N-1.

Every tensor stays an ordinary CPU tensor. Its storage may carry a tag that names a virtual device (`tags`), and one
TorchFunctionMode answers `.device`, checks that operands agree and tags results (`mode`). `torch.cuda`, DataParallel
and DDP run as they are, on stand-ins for the C++ entry points under them. PyTorch's C++ never gets a "cuda" device.
"""

from collections.abc import Callable
from importlib import import_module

__all__ = ["ENVIRONMENT", "OLDEST_TORCH", "install", "on_context_created"]

OLDEST_TORCH = (2, 6)

#: Variables that must be set before torch is imported. Without this one, transformers downloads CUDA kernels for a
#: model that it loads onto a GPU.
ENVIRONMENT: dict[str, str] = {"USE_HUB_KERNELS": "NO"}

# Refusals come first, so that whatever is emulated replaces its refusal.
_PARTS = (
    *("refusals", "cuda_api", "streams", "randomness", "legacy_types", "storages", "autograd", "data_parallel"),
    *("distributed", "compilers", "frames", "mode"),
)
_context_listeners: list[Callable[[int], None]] = []


def on_context_created(listener: Callable[[int], None]) -> None:
    """Calls `listener` with a device's CUDA index when, and on the thread where, CUDA would create its context."""
    _context_listeners.append(listener)


def install(count: int) -> None:
    """Gives this process `count` virtual GPUs, among which CUDA_VISIBLE_DEVICES selects. It cannot be undone."""
    import torch

    if count < 1:
        raise ValueError(f"--virtual-gpus needs at least 1 GPU, not {count}")
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise RuntimeError(f"--virtual-gpus needs torch {oldest} or later, and this is torch {torch.__version__}")

    driver, *parts = (import_module(f"{__name__}.{name}") for name in ("driver", *_PARTS))
    driver.install(count, _context_listeners)
    for part in parts:
        part.install()
