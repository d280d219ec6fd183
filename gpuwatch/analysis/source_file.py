"""One of the user's files, as far as the recording holds it."""

from __future__ import annotations

from gpuwatch.masking import MASK
from gpuwatch.recording.facts import Source, SourceChanged, SourceLines
from gpuwatch.recording.log import Log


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


def source_files(log: Log) -> dict[str, SourceFile]:
    """By path. A file that was edited after the launch is left out, since its lines are not the ones that ran."""
    changed = {each.path for each in log.all(SourceChanged)}
    pieces: dict[str, list[SourceLines]] = {}
    for piece in log.all(SourceLines):
        pieces.setdefault(piece.path, []).append(piece)
    return {
        each.path: SourceFile(each, pieces.get(each.path, [])) for each in log.all(Source) if each.path not in changed
    }
