"""Reads a tensor's device, shape and size. Nothing here waits for a GPU."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gpuwatch.recording.facts import CPU, OTHER_DEVICE

_MAX_DEPTH, _MAX_ITEMS = 4, 64


def device_of(tensor: Tensor) -> int:
    device = tensor.device
    return device.index if device.type == "cuda" else CPU if device.type == "cpu" else OTHER_DEVICE


def shape_of(tensor: Tensor) -> list[int] | None:
    if tensor.is_nested or nn.parameter.is_lazy(tensor):
        return None
    shape = list(tensor.shape)
    return shape if all(type(size) is int for size in shape) else None


def bytes_of(tensors: Iterable[Tensor | None]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t is not None and not nn.parameter.is_lazy(t))


def named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists and dicts, each with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth < _MAX_DEPTH and isinstance(value, (tuple, list, dict)):
        for step, item in items_of(value):
            yield from named_tensors(item, name + step, depth + 1)


def items_of(container: Mapping[Any, Any] | Iterable[Any]) -> Iterator[tuple[str, Any]]:
    pairs = container.items() if isinstance(container, Mapping) else enumerate(container)
    fields = getattr(type(container), "_fields", None)
    for _, (key, item) in zip(range(_MAX_ITEMS), pairs, strict=False):
        yield f".{fields[key]}" if fields else f"[{key!r}]" if type(key) in (int, str) else "[...]", item
