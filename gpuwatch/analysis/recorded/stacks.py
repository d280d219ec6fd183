"""A process's stacks. Each is known by the number of its innermost node in a tree of frames."""

import re
from functools import lru_cache

from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.recorded.source_file import UserCode
from gpuwatch.recording.contents import Table
from gpuwatch.recording.facts import NONE, Frame


class Stacks:
    def __init__(self, nodes: Table, frames: list[Frame], code: UserCode) -> None:
        self._parents, self._frame_numbers = nodes["parent"].tolist(), nodes["frame"].tolist()
        self._frames, self._code = frames, code
        self._stacks: dict[int, tuple[Frame, ...]] = {NONE: ()}

    def frames(self, node: int) -> tuple[Frame, ...]:
        """Outermost first."""
        if not 0 <= node < len(self._parents):  # a running job may not have written it yet
            return ()
        missing = []
        while node not in self._stacks:
            missing.append(node)
            node = self._parents[node]
        stack = self._stacks[node]
        for node in reversed(missing):
            stack = self._stacks[node] = (*stack, self._frames[self._frame_numbers[node]])
        return stack

    def user_frames(self, node: int) -> list[Frame]:
        return [frame for frame in self.frames(node) if frame.user]

    def user_frame(self, node: int) -> Frame | None:
        return next((frame for frame in reversed(self.frames(node)) if frame.user), None)

    def user_part(self, node: int) -> int:
        """The stack up to the user's innermost frame."""
        while node != NONE and (frames := self.frames(node)) and not frames[-1].user:
            node = self._parents[node]
        return node

    def locate(self, *nodes: int) -> Location | None:
        """The user's innermost line, in the first of these stacks that has one."""
        return self._code.location_of(next(filter(None, map(self.user_frame, nodes)), None))


def module_of(frame: Frame) -> str:
    """The name of the frame's Python module, such as "torch.optim.adam"."""
    return frame.module or _module_by_path(frame.file)


@lru_cache(maxsize=4096)
def _module_by_path(file: str) -> str:
    """Older recordings have only the path. The folders above the one that holds the packages say nothing."""
    path = re.sub(r".*(-packages|/python3[\d.]*|/Lib)/", "", file.replace("\\", "/"))
    return (
        "torch._inductor"
        if "/torchinductor_" in path
        else path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    )
