"""Records whether a sampled line works on a GPU or on the host, by looking at the variables that it uses.

It only reads. No hook, tracer or torch mode is involved, so it cannot change a result or disturb a debugger.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpuwatch.capture.close_look.expressions import Expression, expression_at
from gpuwatch.capture.close_look.variables import read_variables
from gpuwatch.capture.core.internals import own_buffers, own_parameters, submodules
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.recording.facts import Operands
from gpuwatch.tracebacks import OWN_FOLDER

_READS_OF_A_STACK, _ITEMS_READ = 3, 3
_ONLY_DESCRIBES = {"shape", "size", "dtype", "ndim", "dim", "numel"}
_MOVES_TO_HOST = {"cpu", "numpy", "tolist"}


class OperandReader:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.is_traced = False  # the training thread has a debugger or a profiler
        self._reads: Counter[int] = Counter()

    def read(self, stack: int, frame: Any) -> None:
        """`frame` is the innermost of its thread. A stack is read again only while it has shown no tensor."""
        if self._reads[stack] >= _READS_OF_A_STACK:
            return
        while frame and frame.f_code.co_filename.startswith(OWN_FOLDER):
            frame = frame.f_back
        # The thread has moved on since the sample, so the stack table says where it was.
        code, offset = self._recorder.stacks.innermost(stack)
        if frame is None or frame.f_code is not code:
            return
        expression = expression_at(code, offset)
        variables = read_variables(frame, [path[0] for path in expression.paths], self.is_traced) if expression else {}
        if variables is not None:
            fact = _describe(stack, expression, variables) if expression else Operands(id=stack)
            if fact.device != "none" or not self._reads[stack]:
                self._recorder.add(fact)
            self._reads[stack] += 1 if fact.device == "none" else _READS_OF_A_STACK


def _describe(stack: int, expression: Expression, variables: dict[str, Any]) -> Operands:
    values = [value for name, *attributes in expression.paths for value in _follow(variables[name], attributes)]
    data = [value for value in values if _is_tensor(value) or type(value).__name__ == "ndarray"]
    on_gpu = [_is_tensor(each) and each.is_cuda for each in data]
    devices = [str(each) for each in (*values, *expression.texts) if type(each) in (str, torch.device)]
    names_gpu = any(each.partition(":")[0] == "cuda" for each in devices)
    if not _MOVES_TO_HOST.isdisjoint(expression.finished_methods):
        runs_on_gpu = names_gpu or "cuda" in expression.finished_methods
    else:
        # An operation runs where its first tensor is. A number on the CPU may be used with tensors anywhere.
        first = next((is_there for each, is_there in zip(data, on_gpu, strict=True) if is_there or each.ndim), False)
        runs_on_gpu = first or names_gpu or "cuda" in expression.finished_methods
    if any(on_gpu):
        on_both_sides = not all(on_gpu) or "cpu" in devices or "cpu" in expression.methods
    else:
        on_both_sides = names_gpu or "cuda" in expression.methods
    has_mask = expression.has_comparison or any(_is_tensor(each) and each.dtype == torch.bool for each in data[1:])
    return Operands(
        id=stack,
        device="gpu" if runs_on_gpu else "cpu" if data else "none",
        size=max((each.nbytes for each in data if not _is_tensor(each) or each.layout == torch.strided), default=0),
        on_both_sides=on_both_sides,
        has_mask_index=expression.is_index and has_mask,
    )


def _follow(value: Any, attributes: list[str]) -> Iterator[Any]:
    """Yields what a path such as `self.cache.keys` leads to. It uses no property, so none of the script's code runs."""
    for name in attributes:
        if _is_tensor(value):
            if name not in _ONLY_DESCRIBES:
                yield value.device if name == "device" else value
            return
        if type(value) in (list, tuple, dict) or type(value).__name__ == "ndarray":
            break
        value = _attribute(value, name)
    yield from _contents(value, depth=2)


def _attribute(owner: Any, name: str) -> Any:
    try:
        holders = [object.__getattribute__(owner, "__dict__")]
        if issubclass(type(owner), nn.Module):
            holders += [own_parameters(owner), own_buffers(owner), submodules(owner)]
    except AttributeError:
        return None
    return next((holder.get(name) for holder in holders if type(holder) is dict and name in holder), None)


def _contents(value: Any, depth: int) -> Iterator[Any]:
    if depth and type(value) in (list, tuple, dict):
        for item in list(itertools.islice(value.values() if type(value) is dict else value, _ITEMS_READ)):
            yield from _contents(item, depth - 1)
    else:
        yield value


def _is_tensor(value: Any) -> bool:
    """Asking any other subclass for its device could run its `__torch_function__`."""
    kind = type(value)
    return (kind is Tensor or kind is nn.Parameter or kind.__name__ == "DTensor") and not value.is_nested
