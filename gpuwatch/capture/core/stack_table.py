"""Numbers Python stacks, as nodes of a tree."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.source_files import SourceFiles, is_user_file
from gpuwatch.capture.core.threads import drain
from gpuwatch.recording.facts import NONE, Fact
from gpuwatch.recording.writer import Row
from gpuwatch.tracebacks import OWN_FOLDER

MAX_NODES = 40_000
# Frames below these files are many, keep changing, and say nothing about the script.
_OPAQUE = ("<frozen importlib._bootstrap>", internals.COMPILER_FILE)

_PLAIN, _HIDDEN, _ENDS_STACK = range(3)


class StackTable:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int, int], int] = {}
        self._frames: dict[tuple[int, int], int] = {}
        self._codes: dict[int, tuple[CodeType, int]] = {}  # held, so that no id is used twice
        self._user_parts = {NONE: NONE}
        self._points: list[tuple[CodeType, int]] = []  # by node
        self._new_nodes: deque[Row] = deque()
        self._new_frames: deque[tuple[CodeType, int, str]] = deque()
        self.files = SourceFiles()
        self._lock = threading.RLock()

    def here(self) -> int:
        return self.of(sys._getframe(1))

    def of(self, frame: FrameType | None, below: int = NONE) -> int:
        """`below` is the stack of another thread, on whose behalf this frame's thread works."""
        return self._number(reversed([(each.f_code, each.f_lasti, each.f_globals) for each in callers(frame)]), below)

    def of_traceback(self, trace: TracebackType | None) -> int:
        points = []
        while trace is not None:
            points.append((trace.tb_frame.f_code, trace.tb_lasti, trace.tb_frame.f_globals))
            trace = trace.tb_next
        # The body of an imported module is worth keeping here: that is where it failed.
        return self._number(point for point in points if point[0].co_filename != _OPAQUE[0])

    def user_part(self, stack: int) -> int:
        """Cuts the stack at the user's innermost line, so all library calls from that line share one result."""
        return self._user_parts[stack]

    def innermost(self, stack: int) -> tuple[CodeType | None, int]:
        """Returns the code of the stack's last frame, and the offset of the instruction in it."""
        return self._points[stack] if stack != NONE else (None, 0)

    def definitions(self) -> tuple[list[Fact], dict[str, list[Row]]]:
        nodes = drain(self._new_nodes)
        facts: list[Fact] = []
        self.files.read_new_modules()
        for point in drain(self._new_frames):
            facts += self.files.describe(*point)
        return [*facts, *self.files.new_lines()], {"nodes": nodes}

    def _number(self, points: Iterable[tuple[CodeType, int, dict[str, Any]]], node: int = NONE) -> int:
        nodes, codes = self._nodes, self._codes
        inside_opaque = False
        for code, instruction, names in points:
            entry = codes.get(id(code))
            treatment = entry[1] if entry else _treatment(code.co_filename)
            # A script may do all its work while it is being imported, so the user's frames end the opaque part.
            if treatment == _HIDDEN or (inside_opaque and not is_user_file(code.co_filename)):
                continue
            child = nodes.get((node, id(code), instruction))
            node = self._add(node, code, instruction, treatment, names.get("__name__")) if child is None else child
            inside_opaque = treatment == _ENDS_STACK
        return node

    def _add(self, parent: int, code: CodeType, instruction: int, treatment: int, module: object) -> int:
        user = is_user_file(code.co_filename)
        with self._lock:
            key = parent, id(code), instruction
            if key in self._nodes:
                return self._nodes[key]
            if len(self._nodes) >= MAX_NODES * (2 if user else 1):
                return parent
            self._codes[id(code)] = code, treatment
            if key[1:] not in self._frames:
                self._frames[key[1:]] = len(self._frames)
                self._new_frames.append((code, instruction, module if isinstance(module, str) else ""))
            node = len(self._nodes)
            self._user_parts[node] = node if user else self._user_parts[parent]
            self._points.append((code, instruction))
            self._new_nodes.append((parent, self._frames[key[1:]]))
            self._nodes[key] = node
            return node


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame, and then each frame outside it. Do not store it in that frame: that would make a cycle."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_in_package(frame: FrameType | None, package: str) -> bool:
    return any(str(each.f_globals.get("__name__")).startswith(package) for each in callers(frame))


@functools.lru_cache(maxsize=4096)
def _treatment(path: str) -> int:
    if path.startswith(OWN_FOLDER):
        return _HIDDEN
    return _ENDS_STACK if path.endswith(_OPAQUE) else _PLAIN
