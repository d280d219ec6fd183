"""Masks one of the user's files, and records only the lines that a finding or a diff can need.

Those are the lines around each one that was seen to run, and the statements that rules look for by name. The rest is
recorded as an outline of `...`, so that the file still parses and its blocks keep their extent.
"""

import codecs
import io
import re
import tokenize
from collections.abc import Iterable

from gpuwatch.masking import text as text_masking
from gpuwatch.masking import valid_unicode
from gpuwatch.masking.code import Statement, mask_literals, secret_literals, split_statements
from gpuwatch.masking.names import first_mention
from gpuwatch.recording.facts import Source, SourceLines

_CONTEXT_LINES = 2
# A rule that searches the source for another name must add it here.
_SEARCHED_FOR = re.compile(
    r"^(import|from) |(DataParallel|DDP|data_parallel|DataLoader|TrainingArguments|Trainer|Fabric|Accelerator)\("
    r"|\b(iter|save)\(|detect_anomaly|device_map|get_worker_info|CUDA_[A-Z_]+|cuda:\d|\.(cuda|to)\(\d"
)
_HEADS = {
    **{keyword: f"{keyword} ...:" for keyword in ("if", "elif", "while", "with", "except")},
    **{keyword: f"{keyword}:" for keyword in ("else", "try", "finally")},
    **{"for": "for _ in ...:", "def": "def _():", "class": "class _:"},
}
_MATCH = "match ...:"


class SourceText:
    def __init__(self, path: str, saved: bytes | str) -> None:
        """`saved` is text for a notebook's cell. Raises ValueError or SyntaxError if it is not Python."""
        self.path = valid_unicode(path)
        if isinstance(saved, bytes):
            self._encoding = tokenize.detect_encoding(io.BytesIO(saved).readline)[0]
            text = saved.decode(self._encoding)
        else:
            self._encoding, text = "utf-8", valid_unicode(saved)
        as_saved = io.StringIO(text, newline="").readlines()
        self.lines = [line.rstrip("\r\n") for line in as_saved]
        self._endings = [line[len(bare) :] for line, bare in zip(as_saved, self.lines, strict=True)]
        source = "".join(f"{line}\n" for line in self.lines)
        if (statements := split_statements(source)) is None:
            raise ValueError("it is not Python")
        secrets = list(secret_literals(statements))
        self.masked = mask_literals(source, secrets).split("\n")[:-1]
        self._statements, self._included = statements, set[int]()
        self._at_line = {line: index for index, statement in enumerate(statements) for line in statement.lines}
        self._new: dict[int, str] = {}
        for statement in statements:
            if statement.code and first_mention(" ".join(statement.code)) and statement.literals[:1]:
                _remember_values(statement)
        self.include_matches(_SEARCHED_FOR)

    def outline(self, real_path: str, cell: int | None) -> Source:
        lines, heads = [""] * len(self.lines), dict[int, str]()
        for statement in self._statements:
            if statement.code or not statement.literals[0].text.startswith("#"):
                first = statement.lines[0] - 1
                heads[statement.depth] = _stand_in(statement.code, is_case=heads.get(statement.depth - 1) == _MATCH)
                lines[first] = re.split(r"[^ \t\f]", self.lines[first])[0] + heads[statement.depth]
        return Source(
            path=self.path,
            text="".join(f"{line}\n" for line in lines),
            is_outline=True,
            byte_order_mark=self._encoding == "utf-8-sig",
            is_utf8=codecs.lookup(self._encoding).name.startswith("utf-8"),
            real_path=valid_unicode(real_path),
            cell=cell,
        )

    def new_lines(self) -> list[SourceLines]:
        new, self._new = self._new, {}
        return [SourceLines(path=self.path, lines=new)] if new else []

    def include_around(self, line: int) -> None:
        if (index := self._at_line.get(line)) is None:
            return
        self._include_with_context(index)
        # A long call delays the sample until the next statement, so it may be the last one of the loop.
        head = next(iter(self._heads(index)), None)
        if head is not None and self._statements[head].code[0] in ("for", "while"):
            depth, last = self._statements[index].depth, index
            for later, statement in enumerate(self._statements[index:], index):
                if statement.code and statement.depth < depth:
                    break
                last = later if statement.code and statement.depth == depth else last
            self._include(self._statements[last].lines)

    def include_matches(self, pattern: re.Pattern[str]) -> None:
        for index, statement in enumerate(self._statements):
            if statement.code and any(pattern.search(self.masked[line - 1].lstrip()) for line in statement.lines):
                is_import = statement.code[0] in ("import", "from")
                self._include(statement.lines) if is_import else self._include_with_context(index)

    def include_top_level(self) -> None:
        """Includes everything except the bodies of functions and classes."""
        for index, statement in enumerate(self._statements):
            outermost = self._statements[[index, *self._heads(index)][-1]]
            if statement is outermost or outermost.code[:1] not in (["def"], ["class"], ["async"]):
                self._include_with_context(index)

    def _include_with_context(self, index: int) -> None:
        lines = self._statements[index].lines
        self._include(range(lines.start - _CONTEXT_LINES, lines.stop + _CONTEXT_LINES))
        for head in self._heads(index):
            self._include(self._statements[head].lines)

    def _heads(self, index: int) -> Iterable[int]:
        """The compound statements around this one, innermost first."""
        depth = self._statements[index].depth
        for earlier in range(index - 1, -1, -1):
            if not depth:
                return
            if self._statements[earlier].code and self._statements[earlier].depth < depth:
                depth = self._statements[earlier].depth
                yield earlier

    def _include(self, lines: range) -> None:
        """Includes only whole statements, so that the file still parses."""
        for near in lines:
            whole = self._statements[self._at_line[near]].lines if near in self._at_line else [near]
            for line in (line for line in whole if 0 < line <= len(self.lines) and line not in self._included):
                self._included.add(line)
                self._new[line] = self.masked[line - 1] + self._endings[line - 1]


def _stand_in(code: list[str], is_case: bool) -> str:
    keyword = next((word for word in code if word != "async"), "")
    if keyword == "@":
        return "@_"
    head = "case _:" if is_case else _MATCH if keyword == "match" and code[-1] == ":" else _HEADS.get(keyword)
    return "..." if head is None else head if code[-1] == ":" else f"{head} ..."


def _remember_values(statement: Statement) -> None:
    """Keeps values that look like keys. A plain word is skipped, or every message would have it masked."""
    for literal in statement.literals:
        value = literal.text.lstrip("bBrRuU").strip("'\"")
        if re.fullmatch(r"\S+", value) and not re.fullmatch(r"[A-Za-z_.-]+|cuda:\d+", value):
            text_masking.known_secrets.add(value)
