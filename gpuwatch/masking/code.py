"""Masks Python source. It changes only strings and comments, and every line keeps its number."""

import io
import re
import tokenize
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.masking import MASK
from gpuwatch.masking.names import SECRET_BY_SHAPE, first_mention

Position = tuple[int, int]  # a line, counted from 1, and a character in it


class Literal(NamedTuple):
    """A string or a comment."""

    start: Position
    end: Position
    text: str


class Statement(NamedTuple):
    """A logical line: a simple statement, or the head of a compound one. A comment on a line of its own is one too."""

    lines: range
    code: list[str]  # its tokens, without the literals
    literals: list[Literal]
    depth: int


def split_statements(source: str) -> list[Statement] | None:
    """None if the text is not Python, so that nobody can say where its strings are."""
    try:
        return list(_statements(source))
    except (tokenize.TokenError, SyntaxError, ValueError):
        return None


def secret_literals(statements: list[Statement]) -> Iterator[Literal]:
    """Every string and comment of each statement that mentions a secret, or that a comment calls one."""
    announced = False
    for statement in statements:
        texts = [literal.text for literal in statement.literals]
        # Without its escapes, since "\npassword" holds no name "npassword".
        words = re.sub(r"\\[nrt]", " ", " ".join([*statement.code, *texts]))
        if texts and (announced or first_mention(words) or SECRET_BY_SHAPE.search(words)):
            yield from statement.literals
        announced = (
            not statement.code and (announced or bool(first_mention(words, plainly=True))) and texts[0][0] == "#"
        )


def mask_literals(source: str, literals: list[Literal]) -> str:
    lines = source.split("\n")
    for (first, start), (last, end), text in reversed(literals):
        masked = lines[first - 1][:start] + _masked(text, last - first) + lines[last - 1][end:]
        lines[first - 1 : last] = masked.split("\n")
    return "\n".join(lines)


def mask_code(source: str) -> str:
    """Empty if the text is not Python and mentions a secret."""
    statements = split_statements(source)
    if statements is None:
        return "" if first_mention(source) or SECRET_BY_SHAPE.search(source) else source
    return mask_literals(source, list(secret_literals(statements)))


def _masked(literal: str, line_breaks: int) -> str:
    if literal.startswith("#"):
        return f"# {MASK}"
    prefix, quote = re.split(r"""['"]""", literal)[0], literal[-1] * (3 if line_breaks else 1)
    is_empty = len(literal) == len(prefix) + 2
    return literal if is_empty else prefix + quote + "\n".join([MASK] * (line_breaks + 1)) + quote


def _statements(source: str) -> Iterator[Statement]:
    lines, depth, first = source.split("\n"), 0, 0
    code: list[str] = []
    literals: list[Literal] = []
    open_strings: list[Position] = []  # from Python 3.12 on, an f-string comes as several tokens
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        kind = tokenize.tok_name[token.type]
        depth += {"INDENT": 1, "DEDENT": -1}.get(kind, 0)
        if kind == "ERRORTOKEN" and token.string in "'\"":
            raise ValueError("a string does not end")
        if kind in ("INDENT", "DEDENT", "ENDMARKER"):
            continue
        if kind == "NEWLINE" or (kind == "NL" and not code and not open_strings):
            if first:
                yield Statement(range(first, token.start[0] + 1), code, literals, depth)
            first, code, literals = 0, [], []
            continue
        first = first or token.start[0]
        if kind.endswith("STRING_START"):
            open_strings.append(token.start)
        elif kind.endswith("STRING_END"):
            start = open_strings.pop()
            if not open_strings:
                literals.append(Literal(start, token.end, _between(lines, start, token.end)))
        elif kind in ("STRING", "COMMENT") and not open_strings:
            last_line = token.string.rpartition("\n")[2]
            end = token.end[0], len(last_line) + (token.start[1] if token.start[0] == token.end[0] else 0)
            literals.append(Literal(token.start, end, token.string))
        elif kind != "NL" and not open_strings:
            code.append(token.string)


def _between(lines: list[str], start: Position, end: Position) -> str:
    parts = lines[start[0] - 1 : end[0]]
    parts[-1] = parts[-1][: end[1]]
    return "\n".join(parts)[start[1] :]
