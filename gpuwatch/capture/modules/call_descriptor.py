"""Sees module calls without a hook."""

import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from torch import is_grad_enabled, nn

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import EPOCH_OFFSET
from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.modules.tree import ModuleRecord
from gpuwatch.capture.torch_access.patching import is_tracing, never_compile


class Model(NamedTuple):
    """A module whose every call is counted."""

    reference: weakref.ref[nn.Module]
    record: ModuleRecord
    counters: dict[bool, EventCounter]  # by whether gradients are on


class CallDescriptor:
    """Every module call first reads an attribute that `Module.compile()` sets. This returns None and notes the call.

    Unlike a hook it causes no recompile or warning under torch.compile, and it can sit on one class alone.
    """

    def __init__(self, notify: Callable[[nn.Module], object]) -> None:
        self.models: dict[int, Model] = {}  # by their ids
        self.notify, self.everything = notify, False
        self.name, self._module_call = internals.COMPILED_CALL.slot[1], internals.MODULE_CALL.value.__code__
        never_compile(CallDescriptor.__get__)

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> None:
        if is_tracing():
            return
        if not self.everything:
            model = self.models.get(id(module))
            if model is None or model.reference() is not module:
                return
            if counter := model.counters.get(is_grad_enabled()):
                # A copy of EventCounter.count(), because a guarded call costs 1% of a 2 ms step.
                counter.times.append(perf_counter() + EPOCH_OFFSET)
                return
        if module is not None and sys._getframe(1).f_code is self._module_call:
            self.notify(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle saves the attributes of a class defined in a script."""
        return type(None), ()
