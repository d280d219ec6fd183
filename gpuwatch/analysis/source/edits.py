"""Writes mechanical fixes as diffs of the user's own lines. No file is ever changed."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuwatch.analysis.source.syntax import SourceNode, callee, parse
from gpuwatch.analysis.source.unified_diff import unified_diff

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Edit(NamedTuple):
    """Positions are (line, byte in that line), as the ast module counts."""

    target: SourceNode
    start: tuple[int, int]
    end: tuple[int, int]
    text: str


def diff(edits: Iterable[Edit]) -> str | None:
    by_file: dict[str, dict[tuple[object, ...], Edit]] = {}
    for edit in edits:
        by_file.setdefault(edit.target.file, {})[edit[1:]] = edit
    if not by_file:
        return None
    process = next(iter(next(iter(by_file.values())).values())).target.process
    changes = {
        process.code.files[file]: _edited(process.code.texts[file], list(each.values()))
        for file, each in by_file.items()
    }
    # An edit can break the syntax, as after an argument in its own parentheses, so the result must still parse.
    return unified_diff(changes, process.info.directory) if all(parse(text).body for text in changes.values()) else None


def _edited(text: str, edits: list[Edit]) -> str:
    lines = [line + b"\n" for line in text.encode().removesuffix(b"\n").split(b"\n")]
    for edit in sorted(edits, key=lambda each: each.start)[::-1]:
        (first, start), (last, end) = edit.start, edit.end
        lines[first - 1 : last] = [lines[first - 1][:start] + edit.text.encode() + lines[last - 1][end:]]
    return b"".join(lines).decode()


def replace(target: SourceNode, text: str) -> Edit:
    node = target.node
    return Edit(target, (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset), text)


def prepend(target: SourceNode, text: str) -> Edit:
    position = target.node.lineno, target.node.col_offset
    return Edit(target, position, position, text)


def insert_before(statement: SourceNode, line: str) -> Edit:
    position = statement.node.lineno, 0
    return Edit(statement, position, position, f"{_indent(statement)}{line}\n")


def set_keywords(call: SourceNode | None, positions: dict[str, int] | None = None, **values: object) -> list[Edit]:
    """`positions` has each argument's index if it is positional. Nothing is added to a call with `**options`."""
    if call is None:
        return []
    edits, added = [], ""
    for name, value in values.items():
        position = (positions or {}).get(name, len(call.node.args))
        given = keyword.value if (keyword := call.keyword(name)) else next(iter(call.node.args[position:]), None)
        if given:
            edits.append(replace(call.at(given), str(value)))
        elif any(keyword.arg is None for keyword in call.node.keywords):
            return []
        else:
            added += f", {name}={value}"
    ends = [(node.end_lineno, node.end_col_offset) for node in (*call.node.args, *call.node.keywords)]
    end = max(ends, default=(call.node.end_lineno, call.node.end_col_offset - 1))
    return [*edits, Edit(call, end, end, added if ends else added.removeprefix(", "))]


def ensure_import(target: SourceNode, module: str) -> list[Edit]:
    body = parse(target.process.code.texts[target.file]).body
    imports = [node for node in body if isinstance(node, (ast.Import, ast.ImportFrom))]
    bound = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
    if module in bound:
        return []
    first = next((node for node in imports if getattr(node, "module", "") != "__future__"), body[0])
    return [insert_before(target.at(first), f"import {module}")]


def guard_main(start: SourceNode) -> list[Edit]:
    """Spawned workers import the script again, so what trains, and what fills a GPU, must not run on import."""
    top = [start, *start.ancestors()][-2]
    if isinstance(top.node, ast.If) and "__name__" in ast.unparse(top.node.test):
        return []
    edits, guarded_names, inside = [], set[str](), False
    for statement in parse(top.process.code.texts[top.file]).body:
        nodes = list(ast.walk(statement))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        guard = not isinstance(statement, _DEFINITIONS) and (
            statement.lineno >= top.node.lineno
            or any(callee(node) in ("cuda", "to", "DataLoader") for node in nodes)
            or any(name.id in guarded_names for name in names)
        )
        if guard:
            guarded_names |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
            edits += _indented(top.at(statement), "" if inside else 'if __name__ == "__main__":\n')
        inside = guard
    return edits


def _indented(statement: SourceNode, heading: str) -> list[Edit]:
    strings = [node for node in ast.walk(statement.node) if isinstance(node, (ast.Constant, ast.JoinedStr))]
    in_strings = {line for node in strings for line in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    first, last = statement.node.lineno, statement.node.end_lineno
    lines = [line for line in range(first, last + 1) if line not in in_strings and _line(statement, line).strip()]
    step = "\t" if "\n\t" in statement.process.code.texts[statement.file] else "    "
    return [Edit(statement, (line, 0), (line, 0), heading + step if line == first else step) for line in lines]


def _line(target: SourceNode, number: int) -> str:
    return target.process.code.texts[target.file].split("\n")[number - 1]


def _indent(statement: SourceNode) -> str:
    return re.split(r"\S", _line(statement, statement.node.lineno))[0]
