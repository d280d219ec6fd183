"""CUDA_VISIBLE_DEVICES, read as CUDA reads it."""

from __future__ import annotations

import re

VARIABLE = "CUDA_VISIBLE_DEVICES"


def uuid_of(card: int) -> str:
    """The UUID as torch gives it. NVML and the mask put "GPU-" in front."""
    return f"virtual-{card}"


def visible_cards(mask: str | None, count: int) -> list[int]:
    """The physical cards behind cuda:0, cuda:1 and so on.

    The list ends at the first entry that names no card, and a card named twice hides them all.
    """
    if mask is None:
        return list(range(count))
    find = _card_by_uuid if mask.startswith("GPU-") else _card_by_index
    cards: list[int] = []
    for entry in mask.split(","):
        card = find(entry.strip(), count)
        if card is None:
            break
        if card in cards:
            return []
        cards.append(card)
    return cards


def _card_by_index(entry: str, count: int) -> int | None:
    number = re.match(r"[+-]?[0-9]+", entry)  # like strtoul, which reads "1gpu2" as 1
    return int(number[0]) if number and 0 <= int(number[0]) < count else None


def _card_by_uuid(entry: str, count: int) -> int | None:
    names = [f"GPU-{uuid_of(card)}" for card in range(count)]
    if entry in names:  # although virtual-1 is also the start of virtual-10
        return names.index(entry)
    matches = [card for card, name in enumerate(names) if entry.startswith("GPU-") and name.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
