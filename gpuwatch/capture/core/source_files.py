"""Tells the user's code from libraries', and finds the text of the code that really runs."""

import contextlib
import dis
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType

import psutil

from gpuwatch.capture.core import script_at_launch
from gpuwatch.capture.core.process_info import cell_number
from gpuwatch.capture.core.source_text import SourceText
from gpuwatch.masking import valid_unicode
from gpuwatch.masking.code import mask_code
from gpuwatch.recording.facts import Fact, Frame, SourceChanged
from gpuwatch.tracebacks import OWN_FOLDER

_MAX_ALL_BYTES = 8_000_000
_CLOCK_SLACK = 2.0  # a file server's clock may differ from this machine's
_REWRITERS = ("__compiled_fn", "__resume_at", "torch_dynamo_resume", "@py")  # Dynamo and pytest
_STDLIB, _SCRIPTS = sysconfig.get_path("stdlib") + os.sep, sysconfig.get_path("scripts")
_KNOWN_BY_NAME = {"torch", *sys.stdlib_module_names}  # their functions' names say enough, so no code is recorded
_user_packages: list[str] = []


class SourceFiles:
    """Reads each file early, because people edit a script for the next experiment while this one runs."""

    def __init__(self) -> None:
        self._saved: dict[str, bytes] = dict(script_at_launch.saved)  # by real path
        self._texts: dict[str, SourceText | None] = {}
        self._compiled: dict[str, set[tuple[object, ...]]] = {}
        self._modules_seen: set[str] = set()
        self._wanted: list[re.Pattern[str] | None] = []
        self._process_started = psutil.Process().create_time()

    def want(self, pattern: re.Pattern[str] | None) -> None:
        """Also records the statements that match, or with None, all those at the top level."""
        self._wanted.append(pattern)

    def read_new_modules(self) -> None:
        if len(sys.modules) != len(self._modules_seen):
            modules = sys.modules.copy()
            new, self._modules_seen = modules.keys() - self._modules_seen, set(modules)
            # Only plain modules: asking a lazy one for anything would import it.
            paths = (vars(modules[name]).get("__file__") for name in new if type(modules[name]) is ModuleType)
            for path in paths:
                if isinstance(path, str) and path.endswith(".py") and is_user_file(path):
                    self._read(path)

    def describe(self, code: CodeType, instruction: int, module: str) -> Iterator[Fact]:
        """Yields the Frame, after any new facts about its file."""
        path, instruction = code.co_filename, max(instruction, 0)
        line = next((n for start, end, n in code.co_lines() if start <= instruction < end and n), code.co_firstlineno)
        operation, user = dis.opname[code.co_code[instruction]], is_user_file(path)
        entering = operation == "RESUME" or not instruction
        text, whole_line = "", False
        with contextlib.suppress(Exception):  # a file that cannot be read or masked costs only its own text
            if user:
                yield from self._load(code)
                if source := self._texts[path]:
                    source.include_around(line)
                    text, whole_line = _expression(code, instruction, line, source.lines, source.masked)
            elif not entering and module.partition(".")[0] not in _KNOWN_BY_NAME:
                lines = linecache.getlines(path)
                expression, whole_line = _expression(code, instruction, line, lines, lines)
                text = mask_code(expression)
        branches = operation.endswith(("IF_TRUE", "IF_FALSE")) and "BACKWARD" not in operation
        yield Frame(
            file=valid_unicode(path),
            line=line,
            function=getattr(code, "co_qualname", code.co_name),
            module=valid_unicode(module),
            user=user,
            code="" if entering else valid_unicode(text)[:400],
            whole_line=whole_line and not entering,
            entering=entering,
            tests_truth=branches or operation in ("TO_BOOL", "UNARY_NOT"),
        )

    def new_lines(self) -> Iterator[Fact]:
        texts = list(filter(None, self._texts.values()))
        while self._wanted:
            pattern = self._wanted.pop()
            for text in texts:
                text.include_matches(pattern) if pattern else text.include_top_level()
        for text in texts:
            yield from text.new_lines()

    def _load(self, code: CodeType) -> Iterator[Fact]:
        path = code.co_filename
        if path not in self._texts:
            self._texts[path] = None
            saved = self._read(path) or "".join(linecache.getlines(path))  # a notebook's cell is in no file
            if 0 < len(saved) <= script_at_launch.MAX_SOURCE_BYTES:
                text = SourceText(path, saved)
                yield text.outline(os.path.realpath(path) if os.path.isfile(path) else "", cell_number(path))
                self._texts[path] = text
        if self._texts[path] and not self._is_what_runs(code):
            self._texts[path] = None
            yield SourceChanged(path=valid_unicode(path))

    def _read(self, path: str) -> bytes:
        real = os.path.realpath(path)
        with contextlib.suppress(OSError):
            room = min(script_at_launch.MAX_SOURCE_BYTES, _MAX_ALL_BYTES - sum(map(len, self._saved.values())))
            if real not in self._saved and os.path.isfile(real) and os.path.getsize(real) <= room:
                self._saved[real] = Path(real).read_bytes()
        return self._saved.get(real, b"")

    def _is_what_runs(self, code: CodeType) -> bool:
        """A file that was written since the process began must compile to the running code."""
        real = os.path.realpath(code.co_filename)
        if real not in self._compiled:
            try:
                is_old = os.path.getmtime(real) < self._process_started - _CLOCK_SLACK
            except OSError:
                is_old = False
            is_cell = cell_number(code.co_filename) is not None
            if is_old or is_cell or real in script_at_launch.saved or real not in self._saved:
                return True
            try:
                self._compiled[real] = set(_outlines(compile(self._saved[real], real, "exec", dont_inherit=True)))
            except (SyntaxError, ValueError):
                self._compiled[real] = set()
        is_rewritten = any(name.startswith(_REWRITERS) for name in (code.co_name, *code.co_names))
        return is_rewritten or next(_outlines(code)) in self._compiled[real]


def _outlines(code: CodeType) -> Iterator[tuple[object, ...]]:
    """What each function does and on which lines, without the functions inside it."""
    constants = tuple(each for each in code.co_consts if not isinstance(each, CodeType))
    yield code.co_name, code.co_code, code.co_names, constants, tuple(code.co_lines())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _outlines(inner)


@functools.lru_cache(maxsize=4096)
def is_user_file(path: str) -> bool:
    if path.startswith("<"):
        # dataclasses and other libraries generate code that is also called "<string>".
        is_command = path == "<string>" and "-c" in sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        return is_command or path == "<stdin>" or path.startswith("<ipython-input")
    folders = Path(path).parts[:-1]
    package = re.search(r".*[/\\](?:site|dist)-packages[/\\](\w*)", path)
    if package:
        return package[1] in _user_packages and not path.startswith(OWN_FOLDER)
    generated = any(name.startswith("torchinductor_") for name in folders)
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or OWN_FOLDER) + os.sep
    entry_point = os.path.dirname(path) == _SCRIPTS
    return not (generated or entry_point or path.startswith((OWN_FOLDER, _STDLIB, torch_folder)))


def name_user_packages(names: Iterable[str]) -> None:
    """Installed packages count as libraries, unless they are named here."""
    _user_packages[:] = [name.strip().partition(".")[0] for name in names]
    is_user_file.cache_clear()


def _expression(code: CodeType, instruction: int, line: int, lines: list[str], masked: list[str]) -> tuple[str, bool]:
    """A call into C leaves no frame, so only the source tells `.item()` from `.to()`."""
    if hasattr(code, "co_positions"):
        first, last, start, end = next(itertools.islice(code.co_positions(), instruction // 2, None))
        if first and last and start is not None and end and last <= min(len(lines), first + 8):
            parts = [text.encode(errors="replace") for text in lines[first - 1 : last]]
            parts[-1] = parts[-1][:end]
            parts[0] = parts[0][start:]
            if lines[first - 1 : last] == masked[first - 1 : last]:  # masking moves the columns
                return " ".join(part.decode(errors="replace").strip() for part in parts), False
    return masked[line - 1].strip() if 0 < line <= len(masked) else "", True
