"""Writes [0, 1, 2, 5] as "0-2,5", and reads it back."""

from collections.abc import Iterable
from itertools import groupby


def to_ranges(numbers: Iterable[int], separator: str = ",") -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]))
    return separator.join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def from_ranges(text: str) -> list[int]:
    runs = (part.split("-") for part in text.split(",") if part)
    return [number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)]
