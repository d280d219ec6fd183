"""Formats numbers and lists for use in sentences."""

import signal
from collections.abc import Iterable, Sequence

from gpuwatch.analysis.diagnosis import Crash, Location
from gpuwatch.ranges import to_ranges

NOT_MEASURED = "not measured"


def percent(share: float | None) -> str:
    if share is None:
        return NOT_MEASURED
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def duration(seconds: float) -> str:
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{seconds / 60:.3g} min"


def size(byte_count: float | None) -> str:
    if byte_count is None:
        return NOT_MEASURED
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:,.1f} GiB"
    if byte_count >= 2**20:
        return f"{byte_count / 2**20:,.0f} MiB"
    return f"{byte_count / 2**10:,.0f} KiB" if byte_count >= 2**10 else count(byte_count, "byte")


def count(number: float, noun: str, plural: str = "") -> str:
    plural = plural or noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{number:,.0f} {noun if round(number) == 1 else plural}"


def times(number: int) -> str:
    return "once" if number == 1 else count(number, "time")


def called(number: int) -> str:
    return f"called {times(number)}" if number else "never called"


def agreeing(number: float, singular: str, plural: str) -> str:
    """The word that goes with that many."""
    return singular if number == 1 else plural


def cuda_version(number: int) -> str:
    """NVML's 12040 is 12.4."""
    return f"{number // 1000}.{number % 1000 // 10}"


def shape(sizes: Sequence[int] | None) -> str:
    return str(tuple(sizes or ()))


def code(text: str, limit: int = 90) -> str:
    if not text:
        return "code that was not recorded"
    text = text.replace("`", "'")
    return f"`{text if len(text) <= limit else text[: limit - 3] + '...'}`"


def listing(items: Iterable[str], limit: int = 4) -> str:
    distinct = list(dict.fromkeys(items))
    if len(distinct) > limit:
        distinct[limit - 1 :] = [f"{len(distinct) - limit + 1} more"]
    return " and ".join(filter(None, (", ".join(distinct[:-1]), *distinct[-1:])))


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 3" and "ranks 0-2, 5"."""
    distinct = set(numbers)
    runs = to_ranges(distinct).split(",")
    shown = [*runs[:6], "..."] if len(runs) > 6 else runs
    return f"{noun if len(distinct) == 1 else noun + 's'} {', '.join(shown)}"


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def how_it_ended(crash: Crash) -> str:
    """As in "crashed with TypeError"."""
    if crash.signal:
        return f"was ended by {crash.kind}"
    return f"exited with code {crash.exit_code}" if crash.kind == "SystemExit" else f"crashed with {crash.kind}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def at(location: Location | None, preposition: str = " at ") -> str:
    return f"{preposition}{location}" if location else ""
