"""The user's files, as far as the recording holds them."""

from functools import cached_property
from pathlib import PurePosixPath, PureWindowsPath

from gpuwatch.analysis.diagnosis import Location
from gpuwatch.masking import MASK
from gpuwatch.recording.contents import Facts
from gpuwatch.recording.facts import Frame, Source, SourceChanged, SourceLines

_EXCERPT_LINES = 2


class SourceFile:
    def __init__(self, source: Source, pieces: list[SourceLines]) -> None:
        self.source = source
        self.lines = source.text.removesuffix("\n").split("\n")
        # Each line that the recording holds, with its own line ending.
        self._recorded = {number: line for piece in pieces for number, line in piece.lines.items()}
        if not source.is_outline:
            self._recorded = {number: line + source.newline for number, line in enumerate(self.lines, 1)}
            if not source.ends_in_newline:
                self._recorded[len(self.lines)] = self.lines[-1]
        for number, line in self._recorded.items():
            if 0 < number <= len(self.lines):
                self.lines[number - 1] = line.rstrip("\r\n")
        self.text = "".join(f"{line}\n" for line in self.lines)

    def line(self, number: int) -> str | None:
        return self.lines[number - 1] if number in self._recorded and 0 < number <= len(self.lines) else None

    def as_saved(self, number: int) -> str | None:
        """The line exactly as the file has it, or None if a diff, which is UTF-8, could not match it."""
        line = self._recorded.get(number)
        if line is None or MASK in line or not (self.source.is_utf8 or line.isascii()) or line.endswith("\r"):
            return None
        return f"\ufeff{line}" if number == 1 and self.source.byte_order_mark else line


class UserCode:
    def __init__(self, facts: Facts, directory: str) -> None:
        self._facts, self._directory = facts, directory
        self.changed_files = [each.path for each in facts.all(SourceChanged)]

    @cached_property
    def files(self) -> dict[str, SourceFile]:
        """By path. A file that was edited after the launch is left out, since its lines are not the ones that ran."""
        pieces: dict[str, list[SourceLines]] = {}
        for piece in self._facts.all(SourceLines):
            pieces.setdefault(piece.path, []).append(piece)
        unchanged = (each for each in self._facts.all(Source) if each.path not in self.changed_files)
        return {each.path: SourceFile(each, pieces.get(each.path, [])) for each in unchanged}

    @cached_property
    def texts(self) -> dict[str, str]:
        return {path: file.text for path, file in self.files.items()}

    def location_of(self, frame: Frame | None) -> Location | None:
        return self.location(frame.file, frame.line, frame.function) if frame else None

    def location(self, file: str, line: int, function: str = "") -> Location:
        source, nearby = self.files.get(file), range(line - _EXCERPT_LINES, line + _EXCERPT_LINES + 1)
        excerpt = tuple((n, text[:300]) for n in nearby if source and (text := source.line(n)) is not None)
        return Location(self.short_path(file), line, function, excerpt)

    def line_of(self, frame: Frame) -> str:
        if frame.file in self.changed_files:
            return ""
        source = self.files.get(frame.file)
        return ((source and source.line(frame.line)) or frame.code).strip()

    def short_path(self, file: str) -> str:
        path = PureWindowsPath(file) if "\\" in file else PurePosixPath(file)
        if file in self.files and (cell := self.files[file].source.cell):
            return f"In[{cell}]"
        directory = self._directory
        return path.relative_to(directory).as_posix() if directory and path.is_relative_to(directory) else file
