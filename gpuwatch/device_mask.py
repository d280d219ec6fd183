"""CUDA_VISIBLE_DEVICES, read as CUDA reads it."""

import re
from collections.abc import Sequence

MASK_VARIABLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """The positions in `uuids` of the cards behind cuda:0, cuda:1 and so on.

    The list ends at the first entry that names no card, and a card named twice hides them all.
    """
    if mask is None:
        return list(range(len(uuids)))
    find = _card_by_uuid if mask.startswith("GPU-") else _card_by_index
    cards: list[int] = []
    for entry in mask.split(","):
        card = find(entry.strip(), uuids)
        if card is None:
            break
        if card in cards:
            return []
        cards.append(card)
    return cards


def virtual_uuid(card: int) -> str:
    return f"GPU-virtual-{card}"


def _card_by_index(entry: str, uuids: Sequence[str]) -> int | None:
    number = re.match(r"[+-]?[0-9]+", entry)  # like strtoul, which reads "1gpu2" as 1
    return int(number[0]) if number and 0 <= int(number[0]) < len(uuids) else None


def _card_by_uuid(entry: str, uuids: Sequence[str]) -> int | None:
    if entry in uuids:  # although GPU-virtual-1 is also the start of GPU-virtual-10
        return uuids.index(entry)
    matches = [card for card, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None
