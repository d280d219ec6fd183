"""The TorchFunctionMode that sends each torch call to its rule, on every thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _get_current_function_mode_stack

from gpuwatch.tracebacks import drop_own_frames

from . import batch_norm, special_cases, transfers  # noqa: F401 (they register their rules)
from .operations import RULES, Call, Rule, compute, compute_each, create, is_factory, rule
from .patching import wrap

_LIST_OPERATIONS = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")

_chosen: dict[Callable[..., Any], tuple[Rule, str]] = {}


def _choose_rule(function: Any) -> tuple[Rule, str]:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        name = f"{getattr(function.__self__, '__name__', '')}.{name}"
    elif isinstance(function, torch._ops.OpOverload):
        name = function.overloadpacket.__name__
    if name in RULES:
        return RULES[name], name
    if is_factory(function):
        return create, name
    return compute_each if name.startswith(_LIST_OPERATIONS) else compute, name


class VirtualGpuMode(TorchFunctionMode):
    """torch takes a mode off its stack while the mode handles a call, so rules see the real CPU tensors."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            handler, name = _chosen.get(func) or _chosen.setdefault(func, _choose_rule(func))
            return handler(Call(func, name, args, kwargs or {}))
        except BaseException as error:
            drop_own_frames(error)
            raise


def is_on() -> bool:
    return any(isinstance(mode, VirtualGpuMode) for mode in _get_current_function_mode_stack())


def switched_on() -> AbstractContextManager[object]:
    """Runs the script's callbacks inside an operation. A second mode would give copies their source's tag."""
    return nullcontext() if is_on() else VirtualGpuMode()


@contextmanager
def set_aside() -> Iterator[None]:
    """Unlike `real_tensors`, this leaves other modes and tensor subclasses working."""
    ours = isinstance(_get_current_function_mode(), VirtualGpuMode)
    with torch.overrides._pop_mode_temporarily() if ours else nullcontext():
        yield


@rule("__repr__")
def _repr(call: Call) -> str:
    with switched_on():
        return torch._tensor_str._str(*call.args, **call.kwargs)


@rule("__format__")
def _format(call: Call) -> str:
    tensor, specification = call.args
    if tensor.dim() == 0 or specification:
        return call.run()
    with switched_on():
        return str(tensor)


def _create_nested(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This is the only factory that torch does not pass to modes."""
    with set_aside():
        return create(Call(original, "nested_tensor", args, kwargs))


def _run_thread(bootstrap: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    with VirtualGpuMode():
        bootstrap(thread)


def install() -> None:
    wrap(vars(torch._C)["_nested"], "nested_tensor", _create_nested)
    # The stack of modes belongs to a thread. This is outside run(), which subclasses override and tracebacks show.
    wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    VirtualGpuMode().__enter__()
