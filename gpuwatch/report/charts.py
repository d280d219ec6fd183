"""The data that the page's scripts draw: the timeline's lanes and the flame graphs."""

import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuwatch.analysis.causes import BUSY
from gpuwatch.analysis.diagnosis import Diagnosis, FlameNode, Group
from gpuwatch.printable import one_line
from gpuwatch.report import wording
from gpuwatch.report.palette import HATCH_INK, look_of

MAX_FRAMES = 1000  # in one flame graph; bounds the page's size


class Frame(NamedTuple):
    """A box of a flame graph. `start` and `width` are shares of the root."""

    depth: int
    start: float
    width: float
    label: str
    time: str
    cause: str
    user: bool


def timeline_data(diagnosis: Diagnosis) -> dict[str, Any] | None:
    """None where there is nothing to draw."""
    tracks = [_track(group) for group in diagnosis.groups]
    lanes = {"utilization": ["utilization", "idle"], "memory": ["memory"], "module calls": ["calls"]}
    measures = [lane for lane, series in lanes.items() if any(track[name] for track in tracks for name in series)]
    if not diagnosis.timeline.times or not measures:
        return None
    return {
        "times": _rounded(diagnosis.timeline.times, 4),
        "seconds": max(diagnosis.seconds, diagnosis.timeline.times[-1]),
        "phases": diagnosis.timeline.phases,
        "tracks": tracks,
        "measures": measures,
        "virtual": diagnosis.virtual,
        "looks": {cause: look_of(cause)._asdict() for track in tracks for cause in track["idle"]},
        "busyColour": look_of(BUSY).colour,
        "hatchInk": HATCH_INK,
    }


def _track(group: Group) -> dict[str, Any]:
    track = group.track
    return {
        "title": one_line(group.title),
        "status": one_line(group.typical.status),
        "utilization": _rounded(track.utilization, 1),
        "low": _rounded(track.utilization_low, 1),
        "memory": _rounded(track.memory, 2),
        "calls": track.module_calls,
        "idle": {cause: _rounded(shares, 3) for cause, shares in track.idle.items() if any(shares)},
        "stalls": track.stalls,
    }


def _rounded(values: Sequence[float | None] | None, digits: int) -> list[float | None] | None:
    """None for a series with no reading at all, so that it gets no lane."""
    rounded = [None if value is None else round(value, digits) for value in values or []]
    return rounded if any(value is not None for value in rounded) else None


def flame_data(root: FlameNode) -> dict[str, Any]:
    frames = _widest_frames(root)
    return {"frames": frames, "backgrounds": {frame.cause: look_of(frame.cause).css for frame in frames}}


def _widest_frames(root: FlameNode) -> list[Frame]:
    """Widest first, so that a cut at any point leaves every frame its parent."""
    total = root.seconds or 1
    order = itertools.count()
    waiting = [(-root.seconds, next(order), 0, 0.0, root)]
    frames: list[Frame] = []
    while waiting and len(frames) < MAX_FRAMES:
        *_, depth, start, node = heapq.heappop(waiting)
        left, width = round(start / total, 6), round(node.seconds / total, 6)
        time = wording.duration(node.seconds)
        frames.append(Frame(depth, left, width, one_line(node.label), time, node.cause, node.user))
        for child in sorted(node.children, key=lambda child: -child.seconds):
            heapq.heappush(waiting, (-child.seconds, next(order), depth + 1, start, child))
            start += child.seconds
    return frames
