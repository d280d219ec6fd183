"""Remembers the script's objects without keeping them alive."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakRegistry(Generic[T]):
    """A new object reuses the record of a dead one from the same place, so rebuilding it costs no memory.

    The references have no callbacks: Python would swallow a Ctrl-C that landed in one.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], T]] = {}
        self._by_place: dict[Hashable, list[tuple[int, weakref.ref[Any], T]]] = {}

    def find(self, thing: object) -> T | None:
        entry = self._by_id.get(id(thing))
        return entry[1] if entry and entry[0]() is thing else None

    def assign(self, thing: object, place: Hashable, make: Callable[[], T]) -> T:
        slots = self._by_place.setdefault(place, [])
        latest = range(len(slots))[-64:]
        vacant = next((index for index in latest if slots[index][1]() is None), None)
        if vacant is None:
            record = make()
        else:
            key, reference, record = slots.pop(vacant)
            if self._by_id.get(key, (None,))[0] is reference:
                del self._by_id[key]
        reference = weakref.ref(thing)
        slots.append((id(thing), reference, record))
        self._by_id[id(thing)] = reference, record
        return record
