"""Numbers Python stacks, as nodes of a tree, and records the user's source that they run through."""

from __future__ import annotations

import codecs
import dis
import functools
import itertools
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, TracebackType

from gpuwatch.capture.masking import mask_text
from gpuwatch.capture.process import cell_number
from gpuwatch.capture.recorder import drain
from gpuwatch.recording.facts import NONE, Fact, Frame, Source
from gpuwatch.recording.writer import Row

MAX_NODES = 40_000
_MAX_SOURCE_BYTES, _MAX_ALL_SOURCE_BYTES = 300_000, 2_000_000
_OWN = str(Path(__file__).parents[1]) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
# What lies below these is a large and ever-changing tree that says nothing more about the script.
_OPAQUE = ("<frozen importlib._bootstrap>", os.path.join("_dynamo", "convert_frame.py"))

_PLAIN, _HIDDEN, _ENDS_STACK = range(3)


class Stacks:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int, int], int] = {}
        self._frames: dict[tuple[int, int], int] = {}
        self._codes: dict[int, tuple[CodeType, int]] = {}  # held, so that no id is used twice
        self._user_parts = {NONE: NONE}
        self._new_nodes: deque[Row] = deque()
        self._new_frames: deque[tuple[CodeType, int]] = deque()
        self._sources: dict[str, int] = {}
        self._lock = threading.RLock()

    def here(self) -> int:
        return self.of(sys._getframe(1))

    def of(self, frame: FrameType | None) -> int:
        points = []
        while frame is not None:
            points.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return self._number(reversed(points))

    def of_traceback(self, trace: TracebackType | None) -> int:
        points = []
        while trace is not None:
            points.append((trace.tb_frame.f_code, trace.tb_lasti))
            trace = trace.tb_next
        # The body of an imported module is worth keeping here: that is where it failed.
        return self._number(point for point in points if point[0].co_filename != _OPAQUE[0])

    def user_part(self, stack: int) -> int:
        """The stack up to the user's innermost line: the same for all that one line sets off in libraries."""
        return self._user_parts[stack]

    def definitions(self) -> tuple[list[Fact], dict[str, list[Row]]]:
        nodes = drain(self._new_nodes)
        facts: list[Fact] = []
        for code, instruction in drain(self._new_frames):
            facts += self._source_of(code.co_filename)
            facts.append(_describe(code, instruction))
        return facts, {"nodes": nodes}

    def _number(self, points: Iterable[tuple[CodeType, int]]) -> int:
        node, nodes, codes = NONE, self._nodes, self._codes
        inside_opaque = False
        for code, instruction in points:
            known = codes.get(id(code))
            treatment = known[1] if known else _treatment(code.co_filename)
            # A script may do all its work while it is being imported, so the user's frames end the opaque part.
            if treatment == _HIDDEN or (inside_opaque and not is_user_file(code.co_filename)):
                continue
            child = nodes.get((node, id(code), instruction))
            node = self._add(node, code, instruction, treatment) if child is None else child
            inside_opaque = treatment == _ENDS_STACK
        return node

    def _add(self, parent: int, code: CodeType, instruction: int, treatment: int) -> int:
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
                self._new_frames.append((code, instruction))
            node = len(self._nodes)
            self._user_parts[node] = node if user else self._user_parts[parent]
            self._new_nodes.append((parent, self._frames[key[1:]]))
            self._nodes[key] = node
            return node

    def _source_of(self, path: str) -> list[Fact]:
        if path in self._sources or not is_user_file(path):
            return []
        text = "".join(linecache.getlines(path))
        fits = len(text) <= min(_MAX_SOURCE_BYTES, _MAX_ALL_SOURCE_BYTES - sum(self._sources.values()))
        self._sources[path] = len(text) * fits
        if not text or not fits:
            return []
        saved = Path(path).read_bytes() if os.path.isfile(path) else b"\n"  # a notebook's cell is in no file
        return [
            Source(
                path=mask_text(path),
                text=mask_text(text, is_code=True),
                newline="\r\n" if b"\r\n" in saved else "\n",
                ends_in_newline=saved.endswith(b"\n"),
                byte_order_mark=saved.startswith(codecs.BOM_UTF8),
                cell=cell_number(path),
            )
        ]


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    if path.startswith("<"):
        return path in ("<string>", "<stdin>") or path.startswith("<ipython-input")
    folders = Path(path).parts[:-1]
    installed = "site-packages" in folders or "dist-packages" in folders
    generated = any(name.startswith("torchinductor_") for name in folders)
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OWN) + os.sep
    entry_point = os.path.dirname(path) == sysconfig.get_path("scripts")
    return not (installed or generated or entry_point or path.startswith((_OWN, _STDLIB, torch_folder)))


@functools.lru_cache(maxsize=4096)
def _treatment(path: str) -> int:
    if path.startswith(_OWN):
        return _HIDDEN
    return _ENDS_STACK if path.endswith(_OPAQUE) else _PLAIN


def _describe(code: CodeType, instruction: int) -> Frame:
    path, instruction = code.co_filename, max(instruction, 0)
    line = next((n for start, end, n in code.co_lines() if start <= instruction < end and n), code.co_firstlineno)
    operation = dis.opname[code.co_code[instruction]]
    known_by_name = (path.startswith(_STDLIB) and "-packages" not in path) or f"{os.sep}torch{os.sep}" in path
    user = is_user_file(path)
    entering = operation == "RESUME" or not instruction
    needs_text = (user or not known_by_name) and not entering
    text, whole_line = _expression(code, instruction, line) if needs_text else ("", False)
    return Frame(
        file=mask_text(path),
        line=line,
        function=getattr(code, "co_qualname", code.co_name),
        user=user,
        code=mask_text(text, is_code=True)[:400],
        whole_line=whole_line,
        entering=entering,
        tests_truth=operation in ("TO_BOOL", "UNARY_NOT")
        or (operation.endswith(("IF_TRUE", "IF_FALSE")) and "BACKWARD" not in operation),
    )


def _expression(code: CodeType, instruction: int, line: int) -> tuple[str, bool]:
    """A call into C leaves no frame, so only the source tells `.item()` from `.to()`."""
    lines = linecache.getlines(code.co_filename)
    if hasattr(code, "co_positions"):
        first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
        if first and last and start is not None and end and last <= min(len(lines), first + 8):
            parts = [text.encode() for text in lines[first - 1 : last]]
            parts[-1] = parts[-1][:end]
            parts[0] = parts[0][start:]
            return " ".join(part.decode(errors="replace").strip() for part in parts), False
    return lines[line - 1].strip() if 0 < line <= len(lines) else "", True


def frames_of(trace: TracebackType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(trace)]
