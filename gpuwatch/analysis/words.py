"""Numbers and lists as a sentence has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuwatch.ranges import to_ranges


def count(number: float, noun: str, plural: str = "") -> str:
    return f"{number:,.0f} {noun if round(number) == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    return f"{share:.0%}"


def size(number_of_bytes: float) -> str:
    mebibytes = number_of_bytes / 2**20
    if mebibytes >= 10 * 1024:
        return f"{mebibytes / 1024:.1f} GiB"
    return f"{mebibytes:,.0f} MiB" if mebibytes >= 1 or not mebibytes else f"{number_of_bytes / 1024:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def shape(sizes: Sequence[int] | None) -> str:
    return f"({', '.join(map(str, sizes or ()))})"


def code(text: str, limit: int = 90) -> str:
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
    return f"{noun}{'s' * (len(distinct) > 1)} {', '.join(runs[:6])}{', ...' * (len(runs) > 6)}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
