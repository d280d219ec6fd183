"""Which virtual device a tensor is on. The tag sits on its storage, so views and aliases share it.

These functions work on the real CPU tensors: call them from a rule, where the mode is off, or under `real_tensors`.
"""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import driver
from .driver import HOST
from .memory import Allocation

_Result = TypeVar("_Result")

_TAG = "_virtual_gpu"
_PINNED = "_virtually_pinned"

# Older versions let the garbage collector empty the __dict__ of a storage that only a tensor's C++ still needs.
_COLLECTOR_CLEARS_TAGS = torch.__version__ < "2.11"

real_tensors = torch._C.DisableTorchFunction


def tag_owner(tensor: Tensor) -> Any:
    """The object that carries the tensor's tag."""
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as DTensor
        return tag_owner(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    try:
        return tensor.untyped_storage()
    except ValueError:  # a lazy module's parameter refuses most methods
        return tensor.data.untyped_storage()
    except RuntimeError:  # sparse tensors and the wrappers of vmap and grad have no storage
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return tag_owner(torch._C._functorch.get_unwrapped(tensor))
        if tensor.layout == torch.sparse_coo:
            return tensor._values().untyped_storage()
        return tensor if tensor.layout == torch.strided or tensor.is_mkldnn else tensor.values().untyped_storage()


def index_of_storage(storage: Any) -> int:
    tag = storage.__dict__.get(_TAG)
    return HOST if tag is None else tag.index


def index_of(tensor: Tensor) -> int:
    return index_of_storage(tag_owner(tensor))


def tag_storage(storage: _Result, index: int) -> _Result:
    """A storage never changes device: tagging it again only updates its size."""
    driver.ensure_context(index)
    tag = storage.__dict__.get(_TAG)
    if tag is None:
        tag = storage.__dict__[_TAG] = Allocation(index)
        if _COLLECTOR_CLEARS_TAGS and isinstance(storage, torch.UntypedStorage):
            ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))
    if isinstance(storage, torch.UntypedStorage):
        tag.resize(storage.nbytes())
    return storage


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def place(result: _Result, index: int, host_operands: Sequence[Tensor] = ()) -> _Result:
    """Tags the tensors in an operation's result. Aliases of `host_operands` stay on the CPU."""
    if index != HOST:
        for tensor in (result,) if isinstance(result, Tensor) else tensors_in((result,)):
            storage = tag_owner(tensor)
            if tensor.is_cpu and not (host_operands and any(storage is tag_owner(other) for other in host_operands)):
                tag_storage(storage, index)
    return result


def move(tensor: Tensor, index: int) -> Tensor:
    if index_of(tensor) == index:
        return tensor
    # `* 1` copies in backward too, where clone() would share one gradient between two devices.
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    return place(tensor * 1 if needs_grad else tensor.to(copy=True), index)


def pin(tensor: Tensor) -> Tensor:
    driver.ensure_any_context()
    tag_owner(tensor).__dict__[_PINNED] = True
    return tensor


def is_pinned(tensor: Tensor) -> bool:
    return _PINNED in tag_owner(tensor).__dict__
