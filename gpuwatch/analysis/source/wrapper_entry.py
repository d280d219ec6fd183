"""Finds the line at which a script bypasses DataParallel or DDP and calls the module inside it."""

import ast
import itertools
import re
from dataclasses import dataclass

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.recording.facts import Frame, Wrapper

# Python 3.10 has only the last part of a function's name.
_DECORATOR = re.compile(r"<locals>\.\w+$|:(wrap\w*|inner)$|(_contextlib|grad_mode|autocast_mode)\.py:")


@dataclass
class Entry:
    """A line of the user's that enters the wrapped module directly."""

    frame: Frame | None
    method: str  # of the module; empty for a plain call
    in_library: bool = False  # that method
    work: float = 0.0


def entry_into(process: Process, stack: int, wrapper: Wrapper) -> Entry:
    """Steps out of the module's own methods, to the line that called the first of them."""
    kinds = {process.modules.kind(module) for module in process.modules.subtree(wrapper.inner)}
    frames = process.stacks.frames(stack)
    own = [index for index, frame in enumerate(frames) if frame.user]

    def is_inside(frame: Frame) -> bool:
        kind = syntax.class_at(process, frame)
        if kind is None or re.search(r"\.module\b", frame.code):
            return False
        # A class that holds the wrapper is its user. Any other module class may be a base of the wrapped one.
        is_module = any("Module" in ast.unparse(base) for base in kind.node.bases)
        return kind.node.name in kinds or (is_module and "DataParallel" not in kind.text and len(own) > 1)

    while len(own) > 1 and is_inside(frames[own[-1]]):
        own.pop()
    if not own:
        return Entry(None, "")
    line = frames[own[-1]]
    method = _method_called(line, frames[own[-1] + 1 :])
    if method is None or method.function.endswith("call_impl"):
        return Entry(line, "")
    return Entry(line, _name(method), in_library=not method.user)


def _method_called(line: Frame, below: tuple[Frame, ...]) -> Frame | None:
    """Decorators' frames come first. The line names the method, unless it calls an alias."""
    before_any_module = list(itertools.takewhile(lambda frame: not frame.function.endswith("call_impl"), below))
    named = (frame for frame in before_any_module if f".{_name(frame)}(" in line.code)
    undecorated = (frame for frame in below if not _DECORATOR.search(f"{frame.file}:{frame.function}"))
    return next(itertools.chain(named, undecorated), None)


def _name(frame: Frame) -> str:
    return frame.function.rpartition(".")[2]


def wrapper_name(process: Process, wrapper: Wrapper, entry: Entry) -> str:
    """What the script calls the wrapper."""
    unwrapped = re.search(r"([\w.]+)\.module\b", entry.frame.code) if entry.frame else None
    built = process.stacks.user_frame(wrapper.stack)
    construction = syntax.call_at(process, wrapper.stack, "DataParallel", "DDP")
    statement = construction or (syntax.statement_at(process, built) if built else None)
    return unwrapped[1] if unwrapped else syntax.assigned_name(statement) or "model"


def call_the_wrapper(process: Process, entry: Entry) -> list[edits.Edit]:
    """Turns `model.module(x)` into `model(x)`."""
    calls = syntax.calls_on_line(process, entry.frame, "module") if entry.frame else []
    called = [call.at(call.node.func) for call in calls if isinstance(call.node.func, ast.Attribute)]
    return [edits.replace(each, each.at(each.node.value).text) for each in called]
