"""One look for each cause, in bars, charts and flame graphs alike.

There are more causes than colours that everyone can tell apart, so related causes share a hue and differ in hatching,
and a name is always shown beside the colour. The hues come from Okabe and Ito's and Paul Tol's palettes.
"""

import functools
import itertools
from typing import NamedTuple

from gpuwatch.analysis.causes import BUSY, EARLIER, EVALUATION, IDLE_CAUSES, START_UP, UNEXPLAINED, WIND_DOWN
from gpuwatch.analysis.rules.registry import all_rules

GREY = "#a3abb5"
_HUES = {"blue": "#3585c5", "sky": "#88ccee", "teal": "#44aa99", "olive": "#999933", "yellow": "#eedd55", "grey": GREY}
_HUES |= {"orange": "#e69f00", "vermilion": "#d55e00", "rose": "#e39bc2", "wine": "#aa3377", "violet": "#b3a2ea"}
HATCH_INK = "rgba(255,255,255,.55)"

_HATCH_ANGLES = {"": [], "/": [135], "\\": [45], "x": [45, 135], "-": [0], "|": [90], "+": [0, 90]}


class Look(NamedTuple):
    colour: str
    hatch: str = ""  # as plotly names its patterns

    @property
    def css(self) -> str:
        """A value for `background`."""
        stripes = [
            f"repeating-linear-gradient({angle}deg,{HATCH_INK} 0 1.5px,transparent 1.5px 6px)"
            for angle in _HATCH_ANGLES[self.hatch]
        ]
        return ",".join([*stripes, self.colour])


@functools.cache
def _looks() -> dict[str, Look]:
    """Those that share a hue take the hatchings in turn."""
    hues = {BUSY: "blue", EVALUATION: "sky"} | dict.fromkeys((START_UP, WIND_DOWN, EARLIER), "grey")
    hues |= {id: cause.colour for id, cause in IDLE_CAUSES.items()}
    hues |= {id: rule.family.colour for id, rule in all_rules().items() if id not in hues}
    hatches = {hue: itertools.cycle(_HATCH_ANGLES) for hue in _HUES}
    looks = {name: Look(_HUES[hue], next(hatches[hue])) for name, hue in hues.items()}
    # An activity of the host looks like the finding that it would cause. Where several share one, they differ.
    for id, cause in IDLE_CAUSES.items():
        for number, activity in enumerate(cause.activities):
            looks[activity.label] = Look(_HUES["blue"], next(hatches["blue"])) if number else looks[id]
    return looks


def look_of(cause: str) -> Look:
    return _looks().get(cause, Look(GREY))


def in_bar_order(shares: dict[str, float]) -> list[tuple[str, float]]:
    """Busy first, so that bars compare at a glance; then idle causes by size; last what is not steady training."""
    place = {BUSY: -1, UNEXPLAINED: 1, EVALUATION: 2, START_UP: 3, WIND_DOWN: 4}
    entries = [(cause, share) for cause, share in shares.items() if share > 0]
    return sorted(entries, key=lambda entry: (place.get(entry[0], 0), -entry[1]))
