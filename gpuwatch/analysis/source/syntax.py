"""Finds constructs in the user's recorded source. It is parsed and never run."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.facts import Frame


@dataclass(frozen=True, eq=False)
class SourceNode:
    """A node of one of the user's files."""

    process: Process
    file: str
    node: Any

    @property
    def location(self) -> Location:
        return self.process.code.location(self.file, self.node.lineno)

    @property
    def text(self) -> str:
        return ast.get_source_segment(self.process.code.texts[self.file], self.node) or ""

    def at(self, node: ast.AST) -> SourceNode:
        return SourceNode(self.process, self.file, node)

    def ancestors(self) -> Iterator[SourceNode]:
        parents, node = _parents(self.process.code.texts[self.file]), self.node
        while node := parents.get(node):
            yield self.at(node)

    def enclosing(self, *kinds: type) -> SourceNode | None:
        return next((each for each in (self, *self.ancestors()) if isinstance(each.node, kinds)), None)

    def keyword(self, name: str) -> ast.keyword | None:
        return next((keyword for keyword in self.node.keywords if keyword.arg == name), None)


@lru_cache(maxsize=64)
def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # a cell's magics, or a newer Python's syntax
            return ast.Module([], [])


@lru_cache(maxsize=64)
def _parents(text: str) -> dict[ast.AST, ast.AST]:
    return {child: parent for parent in ast.walk(parse(text)) for child in ast.iter_child_nodes(parent)}


def find(process: Process, test: Callable[[Any], object], file: str | None = None) -> list[SourceNode]:
    """In the order of the source."""
    files = {path: text for path, text in process.code.texts.items() if file in (None, path)}
    found = [SourceNode(process, path, node) for path, text in files.items() for node in _parents(text) if test(node)]
    return sorted(found, key=lambda each: (each.file, each.node.lineno, each.node.col_offset))


def place(node: SourceNode | None) -> Location | None:
    return node.location if node else None


def callee(node: ast.AST) -> str:
    """The last part of the called name, or "" if the node is not a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def calls_to(process: Process, *names: str) -> list[SourceNode]:
    return find(process, lambda node: callee(node).endswith(names))


def calls_on_line(process: Process, frame: Frame, *names: str) -> list[SourceNode]:
    """Unlike `calls_to`, the name must match exactly."""
    return find(process, lambda node: callee(node) in names and _covers(node, frame.line), frame.file)


def keywords(process: Process, name: str) -> list[SourceNode]:
    return find(process, lambda node: isinstance(node, ast.keyword) and node.arg == name)


def strings(process: Process, text: str) -> list[SourceNode]:
    return find(process, lambda node: isinstance(node, ast.Constant) and node.value == text)


def call_at(process: Process, stack: int, *names: str) -> SourceNode | None:
    """The call of one of these names that a stack ran. With no stack, the only one in the source."""
    calls, frame = calls_to(process, *names), process.stacks.user_frame(stack)
    if frame:
        calls = [each for each in calls if each.file == frame.file and _covers(each.node, frame.line)]
        calls = [each for each in calls if each.text.split() == frame.code.split()] or calls
    return calls[0] if len(calls) == 1 else None


def statement_at(process: Process, frame: Frame) -> SourceNode | None:
    statements = find(process, lambda node: isinstance(node, ast.stmt) and _covers(node, frame.line), frame.file)
    return statements[-1] if statements else None


def class_at(process: Process, frame: Frame) -> SourceNode | None:
    statement = statement_at(process, frame)
    return statement and statement.enclosing(ast.ClassDef)


def statement_before(statement: SourceNode) -> SourceNode | None:
    """What ran just before: the statement above, or the last one of the loop around it."""
    parent = next(statement.ancestors())
    for block in (getattr(parent.node, name, ()) for name in ("body", "orelse", "finalbody")):
        if statement.node in block:
            index = block.index(statement.node)
            return statement.at(block[index - 1]) if index or isinstance(parent.node, (ast.For, ast.While)) else None
    return None


def assignment_to(process: Process, owner: str, attribute: str) -> SourceNode | None:
    """The one `self.attribute = ...` of a class, or failing that, of the whole source."""
    target = f"self.{attribute}"
    found = find(
        process, lambda node: isinstance(node, ast.Assign) and list(map(ast.unparse, node.targets)) == [target]
    )
    own = [each for each in found if (kind := each.enclosing(ast.ClassDef)) and kind.node.name == owner]
    return (own or found)[0] if len(own or found) == 1 else None


def assigned_name(call: SourceNode | None) -> str | None:
    statement = call and call.enclosing(ast.stmt)
    if statement and isinstance(statement.node, ast.Assign) and not isinstance(statement.node.targets[0], ast.Tuple):
        return ast.unparse(statement.node.targets[0])
    return None


def _covers(node: Any, line: int) -> bool:
    return node.lineno <= line <= node.end_lineno
