"""Finds in the bytecode which variables the running expression uses. It needs no source, and runs no code."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_COMPUTES = ("CALL", "PRECALL", "BINARY_", "INPLACE_", "COMPARE_OP", "UNARY_", "STORE_SUBSCR", "POP_JUMP", "TO_BOOL")
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_JOINED_LOADS = ("LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LONGEST_EXPRESSION = 80  # instructions

Position = tuple[int, int]


class Expression(NamedTuple):
    paths: list[list[str]]  # a variable and then its attributes, as ["self", "weight"], in the order of their use
    texts: list[str]  # string constants
    methods: list[str]  # every attribute that it loads
    finished_methods: list[str]  # those that were loaded before a call that has already returned
    is_index: bool
    has_comparison: bool


@functools.lru_cache(maxsize=4096)
def expression_at(code: CodeType, offset: int) -> Expression | None:
    """None where the instruction only jumps or begins a function, and so cannot be a tensor operation."""
    *before, (current, start, end) = itertools.takewhile(lambda each: each[0].offset <= offset, _instructions(code))
    if not current.opname.startswith(_COMPUTES):
        return None
    start = (start[0], 0) if current.opname == "STORE_SUBSCR" else start
    first = len(before)
    while (
        first > max(len(before) - _LONGEST_EXPRESSION, 0)
        and start <= before[first - 1][1]
        and before[first - 1][2][0] <= end[0]
    ):
        first -= 1
    parts = [each[0] for each in before[first:]]
    # Python 3.13 may join the expression's first load to the instruction before, and then has no position for it.
    has_its_start = (
        bool(parts) and before[first][1] == start and parts[0].opname.startswith((*_LOADS_VARIABLE, "LOAD_CONST"))
    )
    if first and not has_its_start and (joined := before[first - 1][0]).opname in _JOINED_LOADS:
        parts.insert(0, joined._replace(opname="LOAD_FAST", argval=joined.argval[1]))
    paths: list[list[str]] = []
    methods, finished, in_path = list[str](), list[str](), False
    for part in parts:
        if part.opname.startswith(_LOADS_VARIABLE):  # Python 3.13 loads two with one instruction
            paths += [[name] for name in (part.argval if isinstance(part.argval, tuple) else [part.argval])]
        elif part.opname.startswith(_LOADS_ATTRIBUTE):
            methods.append(part.argval)
            if in_path:
                paths[-1].append(part.argval)
        elif part.opname.startswith("CALL"):
            finished = list(methods)
        in_path = part.opname.startswith(_LOADS_VARIABLE) or (in_path and part.opname.startswith(_LOADS_ATTRIBUTE))
    texts = [part.argval for part in parts if part.opname == "LOAD_CONST" and isinstance(part.argval, str)]
    is_index = current.opname == "BINARY_SUBSCR" or current.argrepr == "[]"
    return Expression(paths, texts, methods, finished, is_index, any(part.opname == "COMPARE_OP" for part in parts))


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[dis.Instruction, Position, Position]]:
    return list(_with_positions(code))


def _with_positions(code: CodeType) -> Iterator[tuple[dis.Instruction, Position, Position]]:
    """Python 3.10 knows only the line. An instruction without a position takes that of the one before."""
    start = end = (code.co_firstlineno, 0)
    for instruction in dis.get_instructions(code):
        place: Any = getattr(instruction, "positions", None)
        if place and place.lineno:
            start, end = (place.lineno, place.col_offset or 0), (place.end_lineno, place.end_col_offset or 0)
        elif not place and instruction.starts_line:
            start = end = (instruction.starts_line, 0)
        yield instruction, start, end
