"""Tells the user's code from libraries', and reads its text."""

from __future__ import annotations

import codecs
import dis
import functools
import itertools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType

from gpuwatch.capture.process import cell_number
from gpuwatch.capture.redaction import redact
from gpuwatch.recording.facts import Frame, Source

_MAX_SOURCE_BYTES, _MAX_ALL_SOURCE_BYTES = 300_000, 2_000_000
OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class Sources:
    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}

    def take(self, path: str) -> list[Source]:
        """A file of the user's, the first time that it is asked for and if the recording has room."""
        if path in self._sizes or not is_user_file(path):
            return []
        text = "".join(linecache.getlines(path))
        fits = len(text) <= min(_MAX_SOURCE_BYTES, _MAX_ALL_SOURCE_BYTES - sum(self._sizes.values()))
        self._sizes[path] = len(text) if fits else 0
        if not text or not fits:
            return []
        saved = Path(path).read_bytes() if os.path.isfile(path) else b"\n"  # a notebook's cell is in no file
        return [
            Source(
                path=redact(path),
                text=redact(text, is_code=True),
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
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or OWN_FOLDER) + os.sep
    entry_point = os.path.dirname(path) == sysconfig.get_path("scripts")
    return not (installed or generated or entry_point or path.startswith((OWN_FOLDER, _STDLIB, torch_folder)))


def describe_frame(code: CodeType, instruction: int) -> Frame:
    path, instruction = code.co_filename, max(instruction, 0)
    line = next((n for start, end, n in code.co_lines() if start <= instruction < end and n), code.co_firstlineno)
    operation = dis.opname[code.co_code[instruction]]
    known_by_name = (path.startswith(_STDLIB) and "-packages" not in path) or f"{os.sep}torch{os.sep}" in path
    user = is_user_file(path)
    entering = operation == "RESUME" or not instruction
    branches = operation.endswith(("IF_TRUE", "IF_FALSE")) and "BACKWARD" not in operation
    needs_text = (user or not known_by_name) and not entering
    text, whole_line = _expression(code, instruction, line) if needs_text else ("", False)
    return Frame(
        file=redact(path),
        line=line,
        function=getattr(code, "co_qualname", code.co_name),
        user=user,
        code=redact(text, is_code=True)[:400],
        whole_line=whole_line,
        entering=entering,
        tests_truth=branches or operation in ("TO_BOOL", "UNARY_NOT"),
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
