"""The general rule: an operation's operands share one device, and its results are on that device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from . import autocast, driver, errors, randomness
from .driver import HOST
from .tags import index_of, move, pin, place, tensors_in

CPU = torch.device("cpu")

# In all other operations, CUDA treats a CPU tensor with no dimensions as a number.
_NO_HOST_SCALARS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack"}
_MAY_ALIAS_INPUT = {"as_tensor", "asarray", "sparse_coo_tensor", "sparse_csr_tensor", "sparse_csc_tensor"}


@dataclass(slots=True)
class Call:
    """An intercepted call of a torch function."""

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, keyword: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword)

    def operands(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    def with_keywords(self, **kwargs: Any) -> Call:
        return Call(self.function, self.name, self.args, {**self.kwargs, **kwargs})

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, index: int) -> Any:
        """Runs on the CPU, with the device's random state and autocast settings."""
        if self.name not in randomness.OPERATIONS:
            return self.run() if index == HOST else self._run_as_gpu()
        with randomness.using_generator_of(index, self.kwargs.get("generator")):
            return self.run() if index == HOST else self._run_as_gpu()

    def _run_as_gpu(self) -> Any:
        try:
            if torch.is_autocast_enabled("cuda"):
                return autocast.run(self.function, self.name, self.args, self.kwargs)
            return self.function(*self.args, **self.kwargs)
        except (RuntimeError, AssertionError) as error:
            if clearer := errors.blame_dry_run(self.name, error):
                raise clearer from None
            raise


Rule = Callable[[Call], Any]

#: The exceptions to the general rule, by the name of the function. A property is "name.__get__".
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, handler))
        return handler

    return register


def common_device(name: str, operands: Sequence[Tensor]) -> tuple[int, list[Tensor]]:
    """The device of an operation, and those of its operands that are not on a GPU."""
    index, on_host = HOST, []
    for operand in operands:
        found = index_of(operand)
        if found == HOST:
            on_host.append(operand)
        elif index == HOST:
            index = found
        elif found != index:
            raise errors.device_mismatch(name, index, found)
    if index != HOST:
        for operand in on_host:
            written = operand is operands[0] and name.endswith("_") and not name.endswith("__")
            if operand.is_cpu and (operand.dim() or written or name in _NO_HOST_SCALARS):
                raise errors.device_mismatch(name, index, HOST)
    return index, on_host


def compute(call: Call, unchecked: Sequence[Any] = ()) -> Any:
    """The general rule. Operands in `unchecked` may be on any device."""
    if call.kwargs and (call.kwargs.get("device") is not None or call.kwargs.get("pin_memory")):
        return create(call)
    operands = call.operands()
    if unchecked:
        operands = [operand for operand in operands if not any(operand is other for other in unchecked)]
    index, on_host = common_device(call.name, operands)
    return place(call.run_on(index), index, on_host)


def is_factory(function: Callable[..., Any]) -> bool:
    return function in torch.utils._device._device_constructors()


def _default_device() -> torch.device | None:
    """From `with torch.device(...)` or `torch.set_default_device`, whose mode comes after ours."""
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)), None)


@rule("new", "new_tensor", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
def create(call: Call) -> Any:
    """Factories, which follow their `device` argument, else the default device, else the tensor they start from."""
    device = call.kwargs.get("device")
    if device is None and is_factory(call.function):
        device = _default_device()
    if device is None:
        source = call.kwargs.get("out", call.args[0] if call.args else None)
        index = index_of(source) if isinstance(source, Tensor) else HOST
    else:
        index = driver.resolve(device)
        call = call.with_keywords(device=device if index == HOST else CPU)
    if call.kwargs.get("pin_memory"):
        if index != HOST:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return pin(call.with_keywords(pin_memory=False).run_on(HOST))
    result = call.run_on(index)
    return move(result, index) if call.name in _MAY_ALIAS_INPUT else place(result, index)


def compute_each(call: Call) -> Any:
    """Operations on lists: the i-th tensors must agree, but different i may be on different devices."""
    columns = [arg for arg in call.args if isinstance(arg, (list, tuple)) and arg and isinstance(arg[0], Tensor)]
    shared = [arg for arg in call.args if isinstance(arg, Tensor) and arg.dim() == 0]
    indices = [common_device(call.name, [*row, *shared])[0] for row in zip(*columns, strict=False)]
    results = call.run()
    if isinstance(results, (list, tuple)) and not call.name.endswith("_"):
        for result, index in zip(results, indices, strict=False):
            place(result, index)
    return results
