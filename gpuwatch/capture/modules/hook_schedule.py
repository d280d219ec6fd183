"""Decides when module calls are observed, and by which means.

Hooks on every call would cost 8% of a launch-bound step, and placement rarely changes. So a global forward hook
is on for a window of calls: at first, whenever something new appears, and then from time to time.
"""

import random
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.threads import drain
from gpuwatch.capture.modules.call_descriptor import CallDescriptor, Model
from gpuwatch.capture.modules.call_sites import CallSites
from gpuwatch.capture.modules.tree import ModuleRecord
from gpuwatch.capture.torch_access.patching import as_hook, guard_and_skip_dynamo
from gpuwatch.recording import sources
from gpuwatch.recording.facts import HookCoverage

FIRST_WINDOW_CALLS = 3000
_WINDOW_CALLS = range(200, 2001)
_SECONDS_PER_CALL, _TIME_BUDGET = 15e-6, 0.002
_ROWS_PER_SECOND = 30
_EARLY_SECONDS, _RARER_LATER = 600.0, 4
_FREE_REQUESTS, _SECONDS_PER_REQUEST = 12, 10.0
_MAX_MODELS = 8


class HookSchedule:
    def __init__(self, recorder: Recorder, calls: CallSites, on_model_call: Callable[[], object]) -> None:
        self._recorder, self._calls, self._on_model_call = recorder, calls, on_model_call
        self._coverage = HookCoverage()
        self._lock = threading.RLock()
        self._random = random.Random()  # the script's own random state must not change
        self._counters: dict[ModuleRecord, dict[bool, EventCounter]] = defaultdict(dict)  # shared by a model's rebuilds
        self._descriptor = CallDescriptor(guard_and_skip_dynamo(recorder, sources.MODULES, self._called))
        self._models = self._descriptor.models
        self._patched_classes: set[type] = set()
        self._hook = as_hook(recorder, sources.MODULES, self._observe)
        self._handle: Any = None
        self._calls_left = 0
        self._requests = 0
        self._by_schedule = False
        self._open_since = self._accounted_until = self._next_window = now()
        recorder.before_flush(sources.MODULE_COUNTS, self._tick)
        recorder.on_close(self._switch_off)

    def start(self) -> None:
        self._open(FIRST_WINDOW_CALLS)

    def request_window(self) -> None:
        """Observes module calls for a while, because something new has appeared."""
        allowed = _FREE_REQUESTS + (now() - self._recorder.process.started) / _SECONDS_PER_REQUEST
        if self._calls_left < self._window_calls() and self._requests < allowed:
            self._requests += 1
            self._open(self._window_calls())

    def give_way_to_compiler(self) -> None:
        """Drops the global hook permanently. It would break a full graph, and each toggle would recompile."""
        with self._lock:
            if not self._coverage.compiled:
                self._switch_off()
                self._coverage.compiled = True
                self._recorder.update(self._coverage)
                self._recorder.patch(nn.Module, self._descriptor.name, self._descriptor)
                self._descriptor.everything = self._calls_left > 0

    def _window_calls(self) -> int:
        return min(max(2 * self._calls.sites, _WINDOW_CALLS[0]), _WINDOW_CALLS[-1])

    def _open(self, calls: int, by_schedule: bool = False) -> None:
        with self._lock:
            if self._calls_left <= 0 and not self._recorder.closed and sources.MODULES not in self._recorder.failed:
                self._calls.forget_frames()
                self._by_schedule, self._open_since = by_schedule, now()
                if self._coverage.compiled:
                    self._descriptor.everything = True
                else:
                    self._handle = nn.modules.module.register_module_forward_pre_hook(self._hook)
            self._calls_left = calls

    def _close(self) -> None:
        with self._lock:
            if self._handle or self._descriptor.everything:
                self._switch_off()
                self._count()
                cost = self._window_calls() * _SECONDS_PER_CALL
                pause = max(cost / _TIME_BUDGET, self._window_calls() / 2 / _ROWS_PER_SECOND)
                pause *= _RARER_LATER if now() - self._recorder.process.started > _EARLY_SECONDS else 1
                self._next_window = now() + pause * self._random.uniform(0.5, 1.5)
                self._coverage.sampled = True
                self._recorder.update(self._coverage)

    def _switch_off(self) -> None:
        handle, self._handle, self._descriptor.everything = self._handle, None, False
        if handle:
            handle.remove()

    def _tick(self) -> None:
        with self._lock:
            if self._calls_left > 0:
                self._count()
            elif now() > self._next_window:
                self._open(self._window_calls(), by_schedule=True)

    def _count(self) -> None:
        """A scheduled window also stands for the time before it. A requested one is not a random sample."""
        time = now()
        observed = max(time - self._open_since, 1e-6)
        represented = max(time - self._accounted_until, observed) if self._by_schedule else observed
        self._open_since, self._accounted_until = time, self._accounted_until + represented
        works = defaultdict(list)
        for site, work in drain(self._calls.seen):
            works[site].append(work)
        rows = [(time, site, len(each), sum(each) * represented / observed) for site, each in works.items()]
        self._recorder.rows["calls"].extend(rows)

    def _observe(self, module: nn.Module, args: object = None) -> None:
        modules = self._calls.modules
        self._calls_left -= 1
        try:
            # A window may open in the middle of a deep recursion, where observing would itself overflow the stack.
            outermost = None if _is_deep(1 / 2) else self._calls.observe(module)
            self._calls_left += self._calls.modules > modules  # a first pass sees the whole model, however large
        except Exception:
            self._switch_off()
            raise
        if outermost:
            self._on_model_call()
            self._add_model(module, outermost)
        if self._calls_left <= 0 or _is_deep(1 / 4):
            self._calls_left = 0
            self._close()

    def _called(self, module: nn.Module) -> None:
        model = self._models.get(id(module))
        if model and model.reference() is module:
            self._count_call(model)
        if self._descriptor.everything:
            self._observe(module)

    def _add_model(self, module: nn.Module, record: ModuleRecord) -> None:
        """From now on counts every call of a model, which gives steps to a loop that has no optimizer."""
        for key, model in list(self._models.items()):
            if model.reference() is None:
                self._models.pop(key, None)
        is_model = record.subtree_bytes and (internals.submodules(module) or record.parent is None)
        if not is_model or id(module) in self._models or len(self._models) >= _MAX_MODELS:
            return
        model = self._models[id(module)] = Model(weakref.ref(module), record, self._counters[record])
        # torch.fx and parametrize make a class for each instance, which must be free to die with it.
        kind = next(each for each in type(module).__mro__ if not _is_made_per_instance(each))
        if kind not in self._patched_classes and kind is not nn.Module and not self._coverage.compiled:
            self._patched_classes.add(kind)
            self._recorder.patch(kind, self._descriptor.name, self._descriptor)
        self._count_call(model)

    def _count_call(self, model: Model) -> None:
        grad, fact = torch.is_grad_enabled(), model.record.fact
        if grad not in model.counters:
            if self._calls.is_being_traced():
                return
            kind, stack = "forward" if grad else "no-grad", self._recorder.stacks.here()
            model.counters[grad] = self._recorder.counters.new(kind=kind, label=fact.kind, stack=stack, owner=fact.id)
        model.counters[grad].count()


def _is_deep(share_of_limit: float) -> bool:
    """A hook makes torch add a frame to every module call, which could take a recursive model over the limit."""
    try:
        return bool(sys._getframe(int(sys.getrecursionlimit() * share_of_limit)))
    except ValueError:
        return False


def _is_made_per_instance(kind: type) -> bool:
    return kind.__module__.startswith(("torch.fx.", "torch.nn.utils.parametrize"))
