"""Splits a finding's texts into the parts that each format styles differently."""

import re

from gpuwatch.printable import printable

_CODE = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def split_lines(text: str) -> list[str]:
    return printable(text).rstrip("\n").split("\n")


def code_spans(prose: str) -> list[tuple[str, bool]]:
    """Splits prose at its backticks into (text, is_code)."""
    return [(part, index % 2 == 1) for index, part in enumerate(_CODE.split(prose)) if part]


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Each line of a unified diff as (text, role). The role is "header", "added", "removed" or "context"."""
    return [(line, _diff_role(line)) for line in split_lines(diff)]


def _diff_role(line: str) -> str:
    if line.startswith(("--- ", "+++ ", "@@")):
        return "header"
    return {"+": "added", "-": "removed"}.get(line[:1], "context")
