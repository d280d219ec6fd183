"""Reads from the user's loops what a stack alone does not show."""

import ast
import re
from collections.abc import Iterable
from functools import lru_cache

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.timing.activities import runs_the_model
from gpuwatch.recording.facts import Frame

_PROGRESS_BARS = re.compile(r"(tqdm|rich|fastprogress|alive_progress)\b")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Loops:
    """A working loop is one that steps an optimizer or calls a module on a GPU."""

    def __init__(self, process: Process) -> None:
        self._sources = process.code.texts
        stacks = {events.series.stack for events in process.events.of("marked", "step")}
        stacks |= {site.stack for site in process.calls.sites.values() if site.outermost and site.device >= 0}
        self.working_lines = {frame.place for stack in stacks for frame in process.stacks.user_frames(stack)}

    def fetching_line(self, stack: tuple[Frame, ...]) -> Frame | None:
        """The `for` or the `next()` of a working loop, if the stack is inside its iterator, whatever kind that is."""
        for depth, frame in enumerate(stack[:-1]):
            _, fetching = _loops_by_line(self._sources.get(frame.file, ""))
            if self._works(frame.file, fetching.get(frame.line, ())) and _only_iterates(stack[depth + 1 :]):
                return frame
        return None

    def repeats_in_a_step(self, frame: Frame) -> bool:
        """The line is in a loop of its own, and not just in the working one."""
        innermost, _ = _loops_by_line(self._sources.get(frame.file, ""))
        return frame.line in innermost and not self._works(frame.file, innermost[frame.line])

    def _works(self, file: str, loop: Iterable[int]) -> bool:
        return any((file, line) in self.working_lines for line in loop)


def _only_iterates(frames: tuple[Frame, ...]) -> bool:
    return (frames[-1].user or not _PROGRESS_BARS.match(module_of(frames[-1]))) and not runs_the_model(frames)


@lru_cache(maxsize=64)
def _loops_by_line(source: str) -> tuple[dict[int, range], dict[int, range]]:
    """The lines of the innermost loop: for each line in a loop, and for each line that fetches from an iterator."""
    innermost: dict[int, range] = {}
    fetching: dict[int, range] = {}
    for loop in ast.walk(syntax.parse(source)):  # outer loops first, so that inner ones overwrite them
        if isinstance(loop, _LOOPS):
            lines = range(loop.lineno, (loop.end_lineno or loop.lineno) + 1)
            calls = (node for node in ast.walk(loop) if isinstance(node, ast.Call))
            next_calls = [call.lineno for call in calls if syntax.callee(call) == "next"]
            innermost |= dict.fromkeys(lines, lines)
            fetching |= dict.fromkeys([*next_calls, loop.lineno] if isinstance(loop, ast.For) else next_calls, lines)
    return innermost, fetching
