"""torch.cuda.FloatTensor and similar types."""

from collections.abc import Callable
from typing import Any

import torch

from .frames import hidden
from .patching import wrap

_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class _GpuTensorType(type):
    is_cuda = True
    is_sparse = False
    layout = torch.strided
    dtype: torch.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype

    @hidden
    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return getattr(torch, cls.__name__)(*args).cuda(device)


_default_is_gpu = False


def _set_default_type(original: Callable[[type], None], tensor_type: type) -> None:
    global _default_is_gpu
    on_gpu = isinstance(tensor_type, _GpuTensorType)
    original(getattr(torch, tensor_type.__name__) if on_gpu else tensor_type)
    if on_gpu != _default_is_gpu:
        torch.set_default_device("cuda" if on_gpu else None)
        _default_is_gpu = on_gpu


def install() -> None:
    for kind in _KINDS:
        name = f"{kind}Tensor"
        members = {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _GpuTensorType(name, (), members))
    wrap(torch._C, "_set_default_tensor_type", _set_default_type)
