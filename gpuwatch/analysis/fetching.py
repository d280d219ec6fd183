"""Recognises the fetching of a batch where no DataLoader shows it: in a generator, or another library's iterator."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from gpuwatch.analysis import syntax
from gpuwatch.analysis.activities import runs_the_model
from gpuwatch.analysis.program import Program
from gpuwatch.recording.facts import Frame

_PROGRESS_BARS = re.compile(r"[/\\](tqdm|rich|fastprogress|alive_progress)[/\\]")


class Fetches:
    """A loop that steps or calls a model takes its batches from its `for` line, or from a `next()` inside it."""

    def __init__(self, program: Program) -> None:
        self._sources = program.sources
        progress = program.events_of("marked", "step", "forward", "no-grad")
        self._ways_to_work = {program.stack(events.series.stack) for events in progress}

    def line_in(self, stack: tuple[Frame, ...]) -> Frame | None:
        """The line that is fetching, if the stack is inside the iterator of such a loop."""
        for depth, frame in enumerate(stack[:-1]):
            loop = _fetching_lines(self._sources.get(frame.file, "")).get(frame.line)
            if loop and self._works_in(loop, depth, frame) and _only_iterates(stack[depth + 1 :]):
                return frame
        return None

    def _works_in(self, loop: range, depth: int, frame: Frame) -> bool:
        inside = (way[depth] for way in self._ways_to_work if len(way) > depth)
        return any(each.file == frame.file and each.line in loop and each.line != frame.line for each in inside)


def _only_iterates(frames: tuple[Frame, ...]) -> bool:
    draws_a_bar = _PROGRESS_BARS.search(frames[-1].file)
    return not draws_a_bar and not runs_the_model(frames)


@lru_cache(maxsize=64)
def _fetching_lines(source: str) -> dict[int, range]:
    """Each with the lines of its loop."""
    lines: dict[int, range] = {}
    for loop in ast.walk(syntax.parse(source)):  # outer loops first, so the innermost has the last word
        if isinstance(loop, (ast.For, ast.While)):
            body = range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
            fetches = [node for node in ast.walk(loop) if isinstance(node, ast.Call) and syntax.callee(node) == "next"]
            lines |= {node.lineno: body for node in (*fetches, loop) if not isinstance(node, ast.While)}
    return lines
