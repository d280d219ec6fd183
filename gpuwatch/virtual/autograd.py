"""Autograd's C++ makes gradients without a tag. This tags each one when it reaches Python."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuwatch.imports import after_import

from . import mode
from .driver import HOST, label
from .frames import hidden
from .operations import Call, rule
from .patching import wrap
from .tags import index_of, place, real_tensors


def _tag_gradient(gradient: Any, index: int | None) -> Any:
    """Puts a gradient on the device of the tensor it belongs to. C++ may hand the same one to two devices."""
    if index is None or not isinstance(gradient, Tensor):
        return gradient
    with real_tensors():
        return place(gradient if index_of(gradient) in (HOST, index) else gradient.clone(), index)


def _indices(values: Iterable[Any]) -> list[int | None]:
    with real_tensors():
        return [index_of(value) if isinstance(value, Tensor) else None for value in values]


@rule("grad.__get__", "_grad.__get__")
def _get_gradient(call: Call) -> Tensor | None:
    return place(call.run(), index_of(call.args[0]))


@rule("grad.__set__", "_grad.__set__")
def _set_gradient(call: Call) -> None:
    tensor, gradient = call.args
    if isinstance(gradient, Tensor) and index_of(gradient) != index_of(tensor):
        raise RuntimeError(
            f"attempting to assign a gradient with device '{label(index_of(gradient))}' to a tensor with device "
            f"'{label(index_of(tensor))}'. Please ensure that the gradient and the tensor are on the same device"
        )
    call.run()


@rule("grad")
def _compute_gradients(call: Call) -> Any:
    gradients, inputs = call.run(), call.argument(1, "inputs")
    if isinstance(gradients, dict):
        return {name: _tag_gradient(gradient, index_of(inputs[name])) for name, gradient in gradients.items()}
    return tuple(map(_tag_gradient, gradients, _indices(inputs)))


@rule("register_hook")
def _register_hook(call: Call) -> Any:
    tensor, hook = call.args[0], call.argument(1, "hook")
    index = index_of(tensor)
    return call.function(tensor, hidden(lambda gradient: hook(_tag_gradient(gradient, index))))


def _leaves(outputs: Sequence[Any]) -> list[Tensor]:
    leaves, seen = [], set()
    waiting: list[Any] = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves


def _run_backward(original: Callable[..., Any], outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    leaves = _leaves(outputs)
    with mode.switched_on():  # for hooks and custom functions: backward() is itself a call that the mode is handling
        gradients = original(outputs, *args, **kwargs)
    with real_tensors():
        for leaf in leaves:  # so that gradients count as memory before anyone reads .grad
            if leaf.is_leaf:
                place(leaf.grad, index_of(leaf))
    return gradients


def _apply_function(original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Notes on a custom function's node where its inputs and outputs were."""
    result = original.__get__(None, cls)(*args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    inside_operation = not mode.is_on()  # the derivative of a custom operator, whose outputs have no tags yet
    with real_tensors():
        for output in outputs:
            if isinstance(output, Tensor) and isinstance(output.grad_fn, cls._backward_cls):
                output.grad_fn._virtual_gpus = None if inside_operation else (_indices(args), _indices(outputs))
                break
    return result


def _run_function_backward(original: Callable[..., Any], node: Any, *gradients: Any) -> Any:
    if not hasattr(node, "_virtual_gpus"):
        return original(node, *gradients)
    if node._virtual_gpus is None:
        with mode.set_aside():
            return original(node, *gradients)
    inputs, outputs = node._virtual_gpus
    result = original(node, *map(_tag_gradient, gradients, outputs))
    returned = result if isinstance(result, tuple) else (result,)
    rows = zip(returned, _indices(returned), inputs, node.needs_input_grad, strict=False)
    for position, (gradient, found, expected, needed) in enumerate(rows):
        if needed and found is not None and expected not in (None, found) and gradient.dim():
            raise RuntimeError(
                f"Function {node.name()} returned an invalid gradient at index {position} - "
                f"expected device {label(expected)} but got {label(found)}"
            )
    return result


def _push_saved_tensor_hooks(original: Callable[..., None], pack: Callable[[Tensor], Any], unpack: Any) -> None:
    """The hook that packs runs inside an operation, and save_on_cpu's asks for pinned memory there."""

    def pack_in_mode(tensor: Tensor) -> Any:
        with mode.switched_on():
            return pack(tensor)

    original(hidden(pack_in_mode), unpack)


def _ignore_devices_in_checkpoints(checkpoint: Any) -> None:
    """An operation saves its own result before that is tagged, so a recomputed one would seem to have moved."""
    checks = checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def install() -> None:
    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    wrap(torch.autograd.function.BackwardCFunction, "apply", _run_function_backward)
    wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", _push_saved_tensor_hooks)
    function: Any = torch.autograd.Function
    apply = inspect.getattr_static(function, "apply")  # Python until torch 2.13, C++ from 2.14
    function.apply = classmethod(hidden(lambda *args, **kwargs: _apply_function(apply, *args, **kwargs)))
    after_import("torch.utils.checkpoint", _ignore_devices_in_checkpoints)
