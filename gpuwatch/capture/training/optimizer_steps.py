"""Counts optimizer steps, replays of CUDA graphs, and the steps that the user marks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.weak_registry import WeakRegistry
from gpuwatch.capture.torch_access.patching import as_hook, guard_and_skip_dynamo, watch_calls
from gpuwatch.capture.torch_access.tensor_info import bytes_of, device_of
from gpuwatch.recording import sources

_OPTIMIZER_GLOBALS = vars(sys.modules[Optimizer.__module__])


class Steps:
    def __init__(self, recorder: Recorder, on_mark: Callable[[], object]) -> None:
        self._stacks, self._new_counter, self._on_mark = recorder.stacks, recorder.counters.new, on_mark
        # Each caller has a counter, because a subclass that calls super().step() reports each step twice.
        self._counters: WeakRegistry[dict[int, EventCounter]] = WeakRegistry()
        self._plain: dict[str, EventCounter] = {}
        self.listeners: list[Callable[[Optimizer, EventCounter], object]] = []
        self.mark = guard_and_skip_dynamo(recorder, sources.STEPS, lambda: self._mark("marked"))
        watch_calls(recorder, sources.STEPS, torch.cuda.CUDAGraph, "replay", after=lambda *_: self._mark("replay"))
        register = sys.modules[Optimizer.__module__].register_optimizer_step_post_hook
        recorder.on_close(register(as_hook(recorder, sources.STEPS, self._stepped)).remove)

    def _stepped(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        caller: Any = sys._getframe(1)
        while caller.f_back and caller.f_globals is not _OPTIMIZER_GLOBALS:
            caller = caller.f_back
        caller = caller.f_back
        counters = self._counters.find(optimizer)
        if counters is None:
            place = self._stacks.user_part(self._stacks.of(caller)), type(optimizer).__name__
            counters = self._counters.assign(optimizer, place, dict)
        key = id(caller and caller.f_code)
        if key not in counters:
            parameters = parameters_of(optimizer)
            counters[key] = self._new_counter(
                kind="step",
                label=type(optimizer).__name__,
                stack=self._stacks.of(caller),
                devices=sorted({device_of(parameter) for parameter in parameters}),
                parameter_bytes=bytes_of(parameter for parameter in parameters if parameter.requires_grad),
            )
        counters[key].count()
        for listener in self.listeners:
            listener(optimizer, counters[key])

    def _mark(self, kind: str) -> None:
        if kind not in self._plain:
            self._plain[kind] = self._new_counter(kind=kind, label=kind, stack=self._stacks.here())
        self._plain[kind].count()
        self._on_mark()


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
