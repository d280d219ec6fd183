"""Finds the line at which a script goes round a wrapper, DataParallel or DDP, into the module inside."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass

from gpuwatch.analysis import edits, syntax
from gpuwatch.analysis.program import Program
from gpuwatch.recording.facts import NONE, Frame, Wrapper


@dataclass
class Entry:
    """A line of the user's that enters the wrapped module directly."""

    frame: Frame | None
    method: str
    work: float = 0.0


def entry_into(program: Program, stack: int, wrapper: Wrapper) -> Entry:
    """Steps out of the module's own methods, to the line that called the first of them."""
    kinds = {program.kind(module) for module in program.subtree(wrapper.inner)}
    frames = program.stack(stack)
    own = [index for index, frame in enumerate(frames) if frame.user]

    def is_inside(frame: Frame) -> bool:
        kind = syntax.class_at(program, frame)
        if kind is None or re.search(r"\.module\b", frame.code):
            return False
        # A class that holds the wrapper is its user. Any other module class may be a base of the wrapped one.
        is_module = any("Module" in ast.unparse(base) for base in kind.node.bases)
        return kind.node.name in kinds or (is_module and "DataParallel" not in kind.text and len(own) > 1)

    while len(own) > 1 and is_inside(frames[own[-1]]):
        own.pop()
    if not own:
        return Entry(None, "")
    called = [frame.function.rpartition(".")[2] for frame in frames[own[-1] + 1 :]]
    method = next((name for name in called if name not in ("decorate_context", "wrapper", "inner")), "")
    return Entry(frames[own[-1]], "" if method.endswith("call_impl") else method)


def wrapper_name(program: Program, wrapper: Wrapper, entry: Entry) -> str:
    """What the script calls the wrapper."""
    unwrapped = re.search(r"([\w.]+)\.module\b", entry.frame.code) if entry.frame else None
    built = program.user_frame(wrapper.stack)
    statement = syntax.statement_at(program, built) if built else syntax.call_at(program, NONE, "DataParallel")
    return unwrapped[1] if unwrapped else syntax.assigned_name(statement) or "model"


def call_the_wrapper(program: Program, entry: Entry) -> list[edits.Edit]:
    """Turns `model.module(x)` into `model(x)`."""
    calls = syntax.calls_on_line(program, entry.frame, "module") if entry.frame else []
    called = [call.at(call.node.func) for call in calls if isinstance(call.node.func, ast.Attribute)]
    return [edits.replace(each, each.at(each.node.value).text) for each in called]
