"""Counts, by line, the calls that move data between the host and a GPU, on every thread.

It wraps a few methods of Tensor for a short time. A torch mode would see more, but it turns fast paths off and causes
recompiles. `sys.setprofile` sees neither `if tensor:` nor autograd's thread, and belongs to other profilers.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from types import MethodType
from typing import Any

from torch import Tensor
from torch.overrides import has_torch_function

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.source_files import is_user_file
from gpuwatch.imports import after_import
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Transfer
from gpuwatch.recording.format import AFTER_TRANSFER, COUNTING_TRANSFERS
from gpuwatch.tracebacks import drop_own_frames

_READS = ("item", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__index__")
_COPIES = ("to", "cpu", "cuda", "copy_")
_JUST_AFTER_SECONDS, _MOST_PLACES = 0.001, 2000


@dataclass(slots=True)
class _Place:
    fact: Transfer
    source: tuple[weakref.ref[Tensor], int | None] | None = None  # of the latest copy, and its count of changes
    had_other_sources: bool = False
    count: int = 0
    size: int = 0
    seconds: float = 0.0


class _CountedMethod:
    """Equal to the method that it wraps, because libraries keep torch's methods as keys of their own tables."""

    def __init__(self, name: str, note: Callable[..., object], give_up: Callable[[], None]) -> None:
        self._name, self._original, self._note, self._give_up = name, getattr(Tensor, name), note, give_up

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        return self if tensor is None else MethodType(self, tensor)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if has_torch_function(args):  # a subclass or a mode is told which method was called, and must see torch's
                self._give_up()
                return self._original(*args, **kwargs)
            started = perf_counter()
            result = self._original(*args, **kwargs)
            if result is not args[0] or self._name == "copy_":
                self._note(self._name, args, kwargs, result, started, sys._getframe().f_back)
            return result
        except BaseException as error:
            drop_own_frames(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Tensor, self._name)


class Transfers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._lock = recorder, threading.RLock()
        note = recorder.guard(sources.TRANSFERS, self._note)
        self._methods = {name: _CountedMethod(name, note, self.give_up) for name in (*_READS, *_COPIES)}
        self._places: dict[tuple[object, ...], _Place] = {}
        self._is_on = self._has_given_up = self._is_paused = False
        self._blocked_until = 0.0
        recorder.before_flush(sources.TRANSFERS, self._flush)
        recorder.on_close(self._take_off)
        # While Dynamo is being imported, it builds its own tables of Tensor's methods.
        recorder.on_close(after_import(internals.DYNAMO, lambda _: self._pause(False), lambda: self._pause(True)))

    def flags(self) -> int:
        is_just_after = perf_counter() - self._blocked_until < _JUST_AFTER_SECONDS
        return self._is_on * (COUNTING_TRANSFERS | AFTER_TRANSFER * is_just_after)

    def switch(self, on: bool) -> None:
        with self._lock:
            if not on:
                self._take_off()
            elif not (self._has_given_up or self._is_paused or self._recorder.closing):
                self._is_on = True
                for name in self._methods.keys() - vars(Tensor).keys():  # one that others have patched stays theirs
                    setattr(Tensor, name, self._methods[name])

    def give_up(self) -> None:
        self._has_given_up = True
        self.switch(False)

    def _pause(self, paused: bool) -> None:
        self._is_paused = paused
        self.switch(False)

    def _take_off(self) -> None:
        self._is_on = False
        for name, method in self._methods.items():
            if vars(Tensor).get(name) is method:
                delattr(Tensor, name)

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, started: float, caller: Any) -> None:
        ended = perf_counter()
        source: Any = next(iter((*args[1:], *kwargs.values()))) if name == "copy_" else args[0]
        to_host = isinstance(source, Tensor) and source.is_cuda
        is_read = name in _READS
        if caller is None or not (to_host if is_read else isinstance(source, Tensor) and to_host != result.is_cuda):
            return
        user = caller
        while user.f_back and not is_user_file(user.f_code.co_filename):
            user = user.f_back
        key = name, to_host, id(caller.f_code), caller.f_lasti, id(user.f_code), user.f_lasti
        if (place := self._places.get(key)) is None:
            if len(self._places) >= _MOST_PLACES:
                return
            fact = Transfer(id=len(self._places), stack=self._recorder.stacks.of(caller), method=name, to_host=to_host)
            if not is_read:
                fact.pinned = (result if to_host else source).is_pinned()
                fact.non_blocking = bool(kwargs.get("non_blocking")) or any(each is True for each in args[1:])
            place = self._places[key] = _Place(fact)
            self._recorder.add(fact)
        if not to_host:
            self._note_source(place, source)
        place.count += 1
        place.size += 8 if name == "nonzero" else source.numel() * source.element_size()
        place.seconds += ended - started
        if not (place.fact.non_blocking and place.fact.pinned):
            self._blocked_until = perf_counter()

    def _note_source(self, place: _Place, source: Tensor) -> None:
        changes = internals.changes_of(source)
        if place.source:
            place.had_other_sources |= place.source[0]() is not source or place.source[1] != changes
            if place.fact.repeats_source == place.had_other_sources:
                place.fact.repeats_source = not place.had_other_sources
                self._recorder.update(place.fact)
        # swap_tensors(), which Module.to() may use on parameters, refuses a tensor that has a weak reference.
        place.source = None if source.requires_grad else (weakref.ref(source), changes)

    def _flush(self) -> None:
        for place in [each for each in list(self._places.values()) if each.count]:
            row = now(), place.fact.id, place.count, place.size, place.seconds
            place.count, place.size, place.seconds, place.source = 0, 0, 0.0, None
            self._recorder.rows["transfers"].append(row)
