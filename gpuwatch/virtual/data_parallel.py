"""The C++ primitives that look at real devices: those under DataParallel, and the optimizers' grouping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import driver
from .driver import HOST
from .patching import replace
from .refusals import refusal
from .tags import index_of, move, place, real_tensors


def _scatter(tensor: Tensor, targets: Sequence[int], sizes: Sequence[int] | None, dim: int, _: Any) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(targets), dim)
    return [chunk.to(target) for chunk, target in zip(chunks, targets, strict=False)]


def _gather(parts: Sequence[Tensor], dim: int, target: int | None) -> Tensor:
    index = HOST if target == -1 else driver.resolve_gpu(target)
    with real_tensors():  # straight into the result, as on CUDA, where copies of the parts take no memory
        for position, part in enumerate(parts):
            if index_of(part) == HOST:
                raise RuntimeError(
                    f"Expected all input tensors to be CUDA tensors, but tensor at index {position} has device 'cpu'"
                )
            if part.dim() != parts[0].dim() or _shape_beside(part, dim) != _shape_beside(parts[0], dim):
                expected = list(parts[0].shape)
                expected[dim] = part.shape[dim]
                raise RuntimeError(
                    f"Input tensor at index {position} has invalid shape {list(part.shape)}, but expected {expected}"
                )
        return place(torch.cat(list(parts), dim), index)


def _shape_beside(tensor: Tensor, dim: int) -> list[int]:
    return [size for axis, size in enumerate(tensor.shape) if axis != dim % tensor.dim()]


def _broadcast_coalesced(parts: Sequence[Tensor], targets: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    with real_tensors():
        if any(index_of(part) != targets[0] for part in parts):
            raise RuntimeError("All tensors must be on devices[0]")
        return [list(parts), *([move(part.detach(), driver.resolve(i)) for part in parts] for i in targets[1:])]


def _group_by_device_and_dtype(columns: Sequence[Sequence[Any]], with_indices: bool = False) -> dict[Any, Any]:
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for row, tensor in enumerate(columns[0]):
        groups.setdefault((tensor.device, tensor.dtype), []).append(row)
    return {
        key: ([[column[row] for row in rows] if column else [] for column in columns], rows if with_indices else [])
        for key, rows in groups.items()
    }


def install() -> None:
    replace(
        torch._C,
        _scatter=_scatter,
        _gather=_gather,
        _broadcast=lambda tensor, targets: [tensor.to(target) for target in targets],
        _broadcast_coalesced=_broadcast_coalesced,
        _group_tensors_by_device_and_dtype=_group_by_device_and_dtype,
        **{f"_{name}_out": refusal(f"torch.cuda.comm.{name}(out=...)") for name in ("scatter", "gather", "broadcast")},
    )
    replace(torch.cuda.nccl, is_available=lambda tensors: False)  # gradients are then summed by copying
