"""Rules for asking where a tensor is, and for moving it."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import driver, tags
from .driver import HOST
from .operations import CPU, Call, rule
from .tags import index_of, move, place, tag_owner


@functools.cache
def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


@rule("device.__get__")
def _device(call: Call) -> torch.device:
    index = index_of(call.args[0])
    return call.run() if index == HOST else _gpu(index)


@rule("is_cuda.__get__")
def _is_cuda(call: Call) -> bool:
    return index_of(call.args[0]) != HOST


@rule("is_cpu.__get__")
def _is_cpu(call: Call) -> bool:
    return index_of(call.args[0]) == HOST and call.run()


@rule("get_device")
def _get_device(call: Call) -> int:
    return index_of(call.args[0])


@rule("device")
def _construct_device(call: Call) -> torch.device:
    """A bare number means the accelerator, which a CPU build does not have."""
    return _gpu(call.args[0]) if call.args and type(call.args[0]) is int else call.run()


def convert(tensor: Tensor, index: int, **options: Any) -> Tensor:
    """Moves and converts with one copy at most."""
    if index != HOST:
        options["device"] = CPU
    result = tensor.to(**options)
    return move(result, index) if tag_owner(result) is tag_owner(tensor) else place(result, index)


def _parse_target(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `to` as device, dtype, non_blocking and memory format."""
    if args and type(args[0]) is int:
        args = (_gpu(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = {**kwargs, "device": _gpu(kwargs["device"])}
    device, *others = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and index_of(args[0]) != HOST:
        device = _gpu(index_of(args[0]))
    return (device, *others)


@rule("_parse_to")
def _parse_to(call: Call) -> tuple[Any, ...]:
    return _parse_target(call.args, call.kwargs)


@rule("to")
def _to(call: Call) -> Tensor:
    tensor, args, kwargs = call.args[0], call.args[1:], dict(call.kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and isinstance(args[-2], bool):  # non_blocking, then copy, which _parse_to refuses
        args, copy = args[:-1], args[-1]
    if "other" in kwargs:
        args = (kwargs.pop("other"), *args)
    device, dtype, _, memory_format = _parse_target(args, kwargs)
    index = index_of(tensor) if device is None else driver.resolve(device)
    memory_format = memory_format or torch.preserve_format
    return convert(tensor, index, device=device, dtype=dtype, copy=copy, memory_format=memory_format)


@rule("type_as")
def _type_as(call: Call) -> Tensor:
    other = call.argument(1, "other")
    return convert(call.args[0], index_of(other), device=other.device, dtype=other.dtype)


@rule("cuda")
def _cuda(call: Call) -> Tensor:
    device = call.argument(1, "device")
    index = driver.resolve("cuda" if device is None else device)
    if index == HOST:
        raise RuntimeError("Invalid device, must be cuda device")
    return convert(call.args[0], index, memory_format=call.kwargs.get("memory_format", torch.preserve_format))


@rule("cpu")
def _cpu(call: Call) -> Tensor:
    return move(call.run(), HOST)


@rule("type")
def _type(call: Call) -> Tensor | str:
    tensor, wanted = call.args[0], call.argument(1, "dtype")
    index = index_of(tensor)
    if wanted is None:
        return call.run() if index == HOST else call.run().replace("torch.", "torch.cuda.")
    if isinstance(wanted, torch.dtype):
        return convert(tensor, index, dtype=wanted)
    if isinstance(wanted, str):
        wanted = torch._utils._import_dotted_name(wanted)
    if wanted is Tensor:
        return convert(tensor, HOST, dtype=torch.get_default_dtype())
    if not wanted.is_cuda:
        return convert(tensor, HOST, dtype=wanted.dtype)
    return convert(tensor, driver.resolve_gpu() if index == HOST else index, dtype=wanted.dtype)


@rule("numpy", "__array__")
def _numpy(call: Call) -> Any:
    index = index_of(call.args[0])
    if index == HOST:
        return call.run()
    if call.kwargs.get("force"):
        return call.run().copy()
    raise TypeError(
        f"can't convert cuda:{index} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )


@rule("pin_memory")
def _pin_memory(call: Call) -> Tensor:
    tensor = call.args[0]
    if index_of(tensor) != HOST:
        kind = tensor.type().replace("torch.", "torch.cuda.")
        raise RuntimeError(f"cannot pin '{kind}' only dense CPU tensors can be pinned")
    return tensor if tags.is_pinned(tensor) else tags.pin(tensor.clone())


@rule("is_pinned")
def _is_pinned(call: Call) -> bool:
    return tags.is_pinned(call.args[0])
