"""Compiled code does not pass through the mode, so torch.compile and TorchScript run eagerly."""

from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.imports import after_import

from . import driver, errors, mode
from .operations import Call, compute
from .patching import replace, wrap


def _stay_eager(dynamo: Any) -> None:
    # Unlike switching Dynamo off, this keeps the wrapper with its `_orig_mod`, which scripts and checkpoints name.
    torch.compiler.set_stance("force_eager")
    replace(dynamo.decorators, _set_stance=lambda stance: stance)


def _fake_on_cpu(original: Callable[..., Any], cls: type, *args: Any, **kwargs: Any) -> Any:
    """DTensor and torch.export trace with fake tensors. One on "cuda" opens a real device, or aborts a CPU build."""

    def on_cpu(value: Any) -> Any:
        is_cuda = isinstance(value, (str, torch.device)) and str(value).startswith("cuda")
        return torch.device("cpu") if is_cuda else value

    return original(cls, *map(on_cpu, args), **{name: on_cpu(value) for name, value in kwargs.items()})


def _with_torchscript(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    torch.jit._state.enable()
    try:
        return original(*args, **kwargs)
    finally:
        torch.jit._state.disable()


def _call_script_method(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A loaded TorchScript module has no Python to fall back on, so a call of it counts as one operation."""
    with mode.set_aside():
        return compute(Call(original, "a TorchScript method", args, kwargs))


def _load_script(original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if map_location is not None and driver.resolve(map_location) != driver.HOST:
        return original(f, "cpu", *args, **kwargs).to(map_location)
    try:
        return original(f, map_location, *args, **kwargs)
    except RuntimeError as error:
        if clearer := errors.blame_dry_run("torch.jit.load of a GPU's module without map_location", error):
            raise clearer from None
        raise


def _save_script(original: Callable[..., None], m: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(m, torch.jit.ScriptModule):
        raise errors.unsupported("torch.jit.save", "Here torch.jit.script and trace return their argument unchanged.")
    original(m, *args, **kwargs)


def install() -> None:
    torch.jit._state.disable()
    wrap(torch.autograd.forward_ad, "make_dual", _with_torchscript)  # it scripts some formulas at its first call
    wrap(torch._C.ScriptMethod, "__call__", _call_script_method)
    if hasattr(torch.jit, "load"):  # torch 2.16 has no TorchScript
        wrap(torch.jit, "load", _load_script)
        wrap(torch.jit, "save", _save_script)
    after_import("torch._dynamo", _stay_eager)
    after_import("torch._subclasses.fake_tensor", lambda module: wrap(module.FakeTensor, "__new__", _fake_on_cpu))
