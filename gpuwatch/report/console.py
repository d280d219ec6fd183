"""Lays text out on a terminal or in a pipe. What to say is `terminal`'s job."""

from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from gpuwatch.printable import one_line
from gpuwatch.report.text import code_spans

_GAP = 2
_WIDEST = 120
_NARROWEST_WRAP = 30


class Printer:
    """Takes only `Text` made by its own methods, so that nothing of the user's is read as markup or as an escape."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, force_jupyter=False, soft_wrap=True)
        self._coloured = self._console.color_system is not None and not self._console.no_color

    def plain(self, text: str, style: str = "") -> Text:
        encoding = self._console.encoding
        return Text().append(one_line(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def prose(self, text: str, style: str = "") -> Text:
        """Code is set off by colour, or keeps its backticks where there is none."""
        if not self._coloured:
            return self.plain(text, style)
        return Text().join(self.plain(part, f"{style} cyan" if code else style) for part, code in code_spans(text))

    def gap(self) -> None:
        self._console.print()

    def line(self, text: Text, indent: int = 0, label: Text | None = None) -> None:
        """On a terminal the text wraps under itself; in a pipe it stays one line, for grep."""
        start = Text(" " * indent) + (label or "")
        for part in self._wrap(text, start.cell_len):
            line = start + part
            line.rstrip()
            self._console.print(line)
            start = Text(" " * start.cell_len)

    def verbatim(self, text: Text, indent: int = 0) -> None:
        """Never wrapped: code and paths get copied."""
        self._console.print(Text(" " * indent) + text)

    def rows(self, rows: Sequence[Sequence[Text]], indent: int = 0) -> None:
        """Aligned columns, of which only the last may wrap."""
        widths = [max(cell.cell_len for cell in column) + _GAP for column in zip(*rows, strict=True)]
        for *cells, last in rows:
            padded = (cell + " " * (width - cell.cell_len) for cell, width in zip(cells, widths, strict=False))
            self.line(last, indent, label=Text().join(padded))

    def _wrap(self, text: Text, column: int) -> list[Text]:
        room = min(self._console.width, _WIDEST) - column
        if not self._console.is_terminal or room < _NARROWEST_WRAP:
            return [text]
        return list(text.wrap(self._console, room, overflow="fold"))
