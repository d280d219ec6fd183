"""One look for each cause, in bars, charts and flame graphs alike.

There are more causes than colours that everyone can tell apart, so kindred causes share a hue and differ in hatching,
and a name always stands beside the colour. The hues come from Okabe and Ito's and Paul Tol's palettes.
"""

from __future__ import annotations

from typing import NamedTuple

from gpuwatch.analysis.model import BUSY, EARLIER, EVALUATION, START_UP, UNEXPLAINED, WAITING_ON_PEERS, WIND_DOWN

BLUE, SKY, TEAL, OLIVE = "#3585c5", "#88ccee", "#44aa99", "#999933"
YELLOW, ORANGE, VERMILION, ROSE = "#eedd55", "#e69f00", "#d55e00", "#e39bc2"
WINE, VIOLET, GREY = "#aa3377", "#b3a2ea", "#a3abb5"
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


# A host activity looks like the finding that it would cause.
_CAUSES = {
    Look(BLUE): [BUSY],
    Look(BLUE, "x"): ["underfilled"],
    Look(GREY): [START_UP],
    Look(GREY, "\\"): [WIND_DOWN],
    Look(GREY, "-"): [EARLIER],
    Look(GREY, "x"): [UNEXPLAINED],
    Look(SKY, "|"): [EVALUATION],
    Look(SKY): ["backward"],
    Look(TEAL): ["launch-bound", "forward"],
    Look(TEAL, "/"): ["debug-mode"],
    Look(BLUE, "/"): ["optimizer"],
    Look(ORANGE): ["input-starved", "data loading"],
    Look(ORANGE, "/"): ["worker-respawn"],
    Look(ORANGE, "x"): ["cpu-limited"],
    Look(ROSE): ["host-work", "other Python"],
    Look(YELLOW): ["host-sync", "reading values"],
    Look(OLIVE, "-"): ["slow-copy", "copying"],
    Look(OLIVE, "\\"): ["recompiling", "compiling"],
    Look(OLIVE, "+"): ["gc-pause", "garbage collection"],
    Look(WINE): ["checkpoint-stall", "saving"],
    Look(WINE, "/"): ["throttled"],
    Look(WINE, "x"): ["other-process"],
    Look(WINE, "|"): ["hang", "killed"],
    Look(VIOLET, "\\"): [WAITING_ON_PEERS],
    Look(VIOLET, "x"): ["straggler"],
    Look(VIOLET, "-"): ["communication-bound", "communication"],
    Look(VERMILION, "/"): ["batch-too-small", "split-mismatch", "devices-take-turns"],
    Look(VERMILION, "\\"): ["not-parallelized", "device-excluded", "single-rank"],
    Look(VERMILION, "x"): ["ranks-share-gpu", "stray-context", "gather-imbalance"],
}
_LOOKS = {cause: look for look, causes in _CAUSES.items() for cause in causes}
_MISPLACED_WORK = Look(VERMILION)


def look_of(cause: str) -> Look:
    return _LOOKS.get(cause, _MISPLACED_WORK)


def in_bar_order(shares: dict[str, float]) -> list[tuple[str, float]]:
    """Busy first, so that bars compare at a glance; then idle causes by size; last what is not steady training."""
    place = {BUSY: -1, UNEXPLAINED: 1, EVALUATION: 2, START_UP: 3, WIND_DOWN: 4}
    entries = [(cause, share) for cause, share in shares.items() if share > 0]
    return sorted(entries, key=lambda entry: (place.get(entry[0], 0), -entry[1]))
