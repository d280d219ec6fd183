"""Finds what a DataParallel replica used that `replicate` did not copy, and the path by which it got there."""

import functools
import linecache
import re
import sys
import traceback
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.internals import is_replica, module_identity
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.source_files import is_user_file
from gpuwatch.capture.modules.tree import ModuleTree
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import device_of, items_of, shape_of
from gpuwatch.masking import valid_unicode
from gpuwatch.masking.code import mask_code
from gpuwatch.recording import sources
from gpuwatch.recording.facts import CPU, NONE, OTHER_DEVICE, UncopiedObject

_DEVICE_ERROR = re.compile(
    r"same device|different from other tensors|should be the same|on the same GPU|but got \w+ on"
)
_MAX_DEPTH, _MAX_TENSORS = 4, 8


class Reached(NamedTuple):
    path: str
    via: str
    value: Any
    owner: nn.Module


class ReplicaErrors:
    def __init__(self, recorder: Recorder, tree: ModuleTree) -> None:
        self._recorder, self._stacks, self._tree = recorder, recorder.stacks, tree
        self._reported: set[object] = set()
        self.latest_error_stack = NONE

    def start(self) -> None:
        watch_calls(self._recorder, sources.REPLICA_ERRORS, *internals.REPLICA_FAILED.slot, before=self._replica_failed)

    def uncopied_layer(self, layer: nn.Module, replicas: list[nn.Module], replica_device: int) -> None:
        """Records a layer that runs in a replica's thread although its weights are on another GPU."""
        if (record := self._tree.record_of(layer)) not in self._reported and replicas:
            self._reported.add(record)
            self._report_layer(layer, replicas, [], replica_device, self._stacks.here())

    def _replica_failed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        where, error = re.fullmatch(r"in replica \d+ on device (\d+)", kwargs.get("where", "")), sys.exc_info()[1]
        if not where or error is None:
            return
        device, stack = int(where[1]), self._stacks.of_traceback(error.__traceback__)
        self.latest_error_stack = stack
        if stack in self._reported or not _DEVICE_ERROR.search(str(error)):
            return
        self._reported.add(stack)
        # These frames have ended, so reading their locals keeps nothing alive for longer.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        modules = [each for frame in frames for each in _modules_of(frame)]
        replicas = [module for module in reversed(modules) if is_replica(module)]
        if not replicas:
            return
        uncopied = next((m for m in modules if not is_replica(m) and _wrong_device(m, device) is not None), None)
        if uncopied is not None:
            self._report_layer(uncopied, replicas, frames, device, stack)
        else:
            self._report_tensors(replicas, frames, device, stack, str(error))

    def _report_layer(
        self, layer: nn.Module, replicas: list[nn.Module], frames: list[FrameType], device: int, stack: int
    ) -> None:
        """`frames` is the traceback of the crash, and is empty if there was none."""

        def holds_layer(each: Reached) -> bool:
            return isinstance(each.value, nn.Module) and any(layer is inner for inner in each.value.modules())

        paths = [each for each in _reach(replicas, frames) if holds_layer(each)]
        used = {name for frame in frames for name in frame.f_code.co_names}
        unknown = Reached("", "", layer, replicas[0])
        found = max(paths, key=lambda each: (_head(each.path) in used, each.value is layer), default=unknown)
        registered = any(module_identity(layer) is module_identity(module) for module in replicas[-1].modules())
        kind = "original" if registered else "layer"
        details = {"target": self._tree.record_of(layer).fact.id, "device": _wrong_device(layer, device)}
        self._add(found, kind=kind, replica_device=device, stack=stack, crashed=bool(frames), **details)

    def _report_tensors(
        self, replicas: list[nn.Module], frames: list[FrameType], device: int, stack: int, message: str
    ) -> None:
        own = [frame for frame in frames if is_user_file(frame.f_code.co_filename)] or frames
        in_locals = {id(value) for frame in frames for value in frame.f_locals.values()}
        failing_line = set(re.findall(r"\w+", linecache.getline(own[-1].f_code.co_filename, own[-1].f_lineno)))
        used = {name for frame in frames for name in (*frame.f_code.co_names, *frame.f_code.co_freevars)}

        def suspicion(each: Reached) -> tuple[bool, ...]:
            names = re.findall(r"[A-Za-z_]\w*", each.path)
            return names[-1] in failing_line, id(each.value) in in_locals, names[0] in failing_line, names[0] in used

        tensors = [each for each in _reach(replicas, frames) if _is_misplaced(each.value, device)]
        suspects = sorted((each for each in tensors if any(suspicion(each))), key=suspicion, reverse=True)
        distinct = list({id(each.value): each for each in reversed(suspects)}.values())
        common = {"replica_device": device, "stack": stack}
        for rank, each in enumerate(sorted(distinct, key=suspicion, reverse=True)[:_MAX_TENSORS]):
            value, is_parameter = each.value, isinstance(each.value, nn.Parameter)
            details = {"device": device_of(value), "shape": shape_of(value), "is_parameter": is_parameter}
            self._add(each, kind="tensor", crashed=rank == 0, **details, **common)
        if not suspects:
            others = [int(index) for index in re.findall(r"cuda:(\d+)", message) if int(index) != device]
            made_in_forward = Reached("", "", None, replicas[0])
            self._add(made_in_forward, kind="tensor", device=others[0] if others else CPU, crashed=True, **common)

    def _add(self, found: Reached, **details: Any) -> None:
        owner = self._tree.record_of(found.owner).fact.id
        self._stacks.files.want(re.compile(rf"self\.{re.escape(_head(found.path))} *="))
        path = mask_code(valid_unicode(found.path))
        self._recorder.add(UncopiedObject(path=path, via=found.via, owner=owner, **details))


def _head(path: str) -> str:
    return re.split(r"\W", path)[0]


def _modules_of(frame: FrameType) -> list[nn.Module]:
    """Returns the frame's `self` and the modules in its closure."""
    values = (frame.f_locals.get(name) for name in ("self", *frame.f_code.co_freevars))
    return [value for value in values if isinstance(value, nn.Module)]


def _is_misplaced(value: Any, device: int) -> bool:
    if not isinstance(value, Tensor):
        return False
    where = device_of(value)
    return where not in (device, OTHER_DEVICE) and (where != CPU or value.dim() > 0)


def _wrong_device(module: nn.Module, device: int) -> int | None:
    misplaced = (t for t in (*module.parameters(), *module.buffers()) if _is_misplaced(t, device))
    return next(map(device_of, misplaced), None)


def _reach(replicas: list[nn.Module], frames: list[FrameType]) -> Iterator[Reached]:
    """The tensors and modules that the replicas can reach, besides their registered ones."""
    seen, bookkeeping = set(map(id, replicas)), internals.module_bookkeeping()
    for replica in {id(each): each for each in replicas}.values():
        classes = [kind for kind in type(replica).__mro__ if not kind.__module__.startswith(("torch.", "builtins"))]
        for via, owner in (("attribute", replica), *(("class attribute", kind) for kind in classes)):
            for name, value in list(vars(owner).items()):
                if name not in bookkeeping and not name.startswith("__"):
                    yield from _descend(Reached(name, via, value, replica), seen, 0)
    for frame in reversed(frames):
        if is_user_file(frame.f_code.co_filename):
            names = [("global", name, frame.f_globals) for name in frame.f_code.co_names]
            names += [("closure", name, frame.f_locals) for name in frame.f_code.co_freevars]
            for via, name, scope in names:
                yield from _descend(Reached(name, via, scope.get(name), replicas[0]), seen, 0)


def _descend(start: Reached, seen: set[int], depth: int) -> Iterator[Reached]:
    value = start.value
    if isinstance(value, (Tensor, nn.Module)):
        yield start
    if isinstance(value, Tensor) or id(value) in seen or depth == _MAX_DEPTH:
        return
    seen.add(id(value))
    via, inside = _contents(value)
    for step, item in inside:
        via_here = via if start.via == "attribute" else start.via
        yield from _descend(Reached(start.path + step, via_here, item, start.owner), seen, depth + 1)


def _contents(value: Any) -> tuple[str, list[tuple[str, Any]]]:
    """Reads no property, so that none of the user's code runs."""
    if type(value) in (list, tuple) or isinstance(value, dict):
        return "dict" if isinstance(value, dict) else "list", list(items_of(value))
    if isinstance(value, types.MethodType):
        return "bound method", [("", value.__self__)]
    if isinstance(value, functools.partial):
        return "closure", [("", item) for item in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return "closure", [("", item) for item in (*cells, *(value.__defaults__ or ()))]
    if isinstance(value, nn.Module):
        return "helper object", [(f".{name}", t) for name, t in (*value.named_parameters(), *value.named_buffers())]
    if isinstance(value, types.ModuleType) or not type(value).__dictoffset__:
        return "", []
    is_function = issubclass(value if isinstance(value, type) else type(value), torch.autograd.Function)
    attributes = [(f".{name}", item) for name, item in list(vars(value).items()) if not str(name).startswith("__")]
    return "autograd.Function" if is_function else "helper object", attributes
