"""Times, with CUDA events, how long the model's stream stands still for collectives.

A GPU that waits in NCCL looks busy to NVML and has a queue that is not empty, so nothing else can see this time.
The events are only ever asked whether they are done. Nothing here waits for a GPU or adds communication.
"""

import functools
import os
import sys
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.cuda.stream_poller import StreamPoller
from gpuwatch.capture.torch_access.patching import guard_and_skip_dynamo, is_tracing, never_compile
from gpuwatch.recording import sources
from gpuwatch.recording.facts import TimedCollective
from gpuwatch.tracebacks import drop_own_frames

# Timing one wait costs the host about 50 microseconds, so only this many are timed in a second.
_EARLY_RATE, _EARLY_SECONDS, _LATER_RATE = 600, 20.0, 25
_MOST_PENDING = 4096
_inherited: list[object] = []  # a forked child, such as a loader's worker, cannot use CUDA even to destroy an event


@dataclass(slots=True)
class _Kind:
    fact: TimedCollective
    count: int = 0


class _Timing(NamedTuple):
    kind: int
    number: int
    weight: float
    stack: int
    stream: Any
    start: Any
    launched: float


class CollectiveTimer:
    def __init__(self, recorder: Recorder, queues: StreamPoller) -> None:
        self._recorder, self._queues = recorder, queues
        self._kinds: dict[tuple[str, str], _Kind] = {}
        self._pending: deque[tuple[_Timing, Any, float, float]] = deque()
        self._previous: tuple[Any, int, float] | None = None  # the latest end that was read: event, device and time
        self._first = self._counted_since = self._calls = 0.0
        self._chance = 1.0
        self.begin, self.end = (recorder.guard(sources.COLLECTIVE_TIMES, each) for each in (self._begin, self._end))
        self._quiet = functools.partial(guard_and_skip_dynamo, recorder, sources.COLLECTIVE_TIMES)
        self._on_backward, self._on_compute_end, self._on_end = map(
            self._quiet, (self._backward_begins, self._compute_ended, self._end)
        )
        self._reading, pid = threading.RLock(), os.getpid()
        recorder.on_close(lambda: _inherited.extend([self] if os.getpid() != pid else []))
        recorder.before_flush(sources.COLLECTIVE_TIMES, self._before_flush)
        self._watch_stream_waits()

    def time_end_of_backward(self, group: Any, ranks: str, root: torch.Tensor) -> None:
        """DDP makes the stream wait for its all-reduces in a callback, which runs after ours has."""
        if not root.is_cuda or root.grad_fn is None or internals.autograd_is_compiled():
            return
        if (chosen := self._choose("gradients", group.group_name, ranks)) is None:
            return
        start = (*chosen, self._recorder.stacks.here(), torch.cuda.current_stream(root.device))
        handles: list[Any] = []
        handles.append(root.grad_fn.register_prehook(functools.partial(self._on_backward, handles, start)))

    def _backward_begins(self, handles: list[Any], start: tuple[Any, ...], gradients: object) -> None:
        handles.pop().remove()
        internals.after_backward(functools.partial(self._on_compute_end, start))

    def _compute_ended(self, start: tuple[Any, ...]) -> None:
        if timing := self._start(*start):
            internals.after_backward(functools.partial(self._on_end, timing))

    def _watch_stream_waits(self) -> None:
        """FSDP communicates on streams of its own, and makes the model's stream wait for their events."""
        original, runs_the_model = torch.cuda.Stream.wait_event, self._queues.runs_the_model
        begin, end = self._quiet(self._begin_wait), self._on_end

        def wait_event(stream: Any, event: Any) -> None:
            if is_tracing():
                return original(stream, event)
            timing = begin(stream, sys._getframe(1)) if runs_the_model(stream) else None
            try:
                original(stream, event)
            except BaseException as error:
                drop_own_frames(error)
                raise
            if timing:
                end(timing)

        never_compile(wait_event)
        self._recorder.patch(torch.cuda.Stream, "wait_event", wait_event)

    def _begin_wait(self, stream: Any, caller: Any) -> _Timing | None:
        if caller.f_code.co_name == "wait_stream":
            caller = caller.f_back
        if not str(caller.f_globals.get("__name__")).startswith("torch.distributed.fsdp"):
            return None
        chosen = self._choose("fsdp", caller.f_code.co_name, "")
        return chosen and self._start(*chosen, self._recorder.stacks.of(caller), stream)

    def _begin(self, operation: str, group: str, ranks: str, device: int) -> _Timing | None:
        """Call this just before a collective is launched or waited for, and `end` just after."""
        if (chosen := self._choose(operation, group, ranks)) is None:
            return None
        stream = torch.cuda.current_stream(device)
        return (
            self._start(*chosen, self._recorder.stacks.here(), stream) if self._queues.runs_the_model(stream) else None
        )

    def _choose(self, operation: str, group: str, ranks: str) -> tuple[int, int, float] | None:
        """Returns the kind, the number and the weight, if this wait is to be timed.

        The choice follows from the number alone, so the ranks time the same ones without having to agree.
        """
        if (kind := self._kinds.get((operation, group))) is None:
            fact = TimedCollective(id=len(self._kinds), operation=operation, group=group, ranks=ranks)
            kind = self._kinds[operation, group] = _Kind(fact)
            self._recorder.add(fact)
        kind.count += 1
        self._calls += 1
        spread_evenly = kind.count * 0.6180339887498949 % 1  # the golden ratio falls in step with no loop
        return (kind.fact.id, kind.count % 2**32, 1 / self._chance) if spread_evenly < self._chance else None

    def _start(self, kind: int, number: int, weight: float, stack: int, stream: Any) -> _Timing | None:
        if self._queues.is_capturing() or len(self._pending) >= _MOST_PENDING:
            return None
        start = torch.cuda.Event(enable_timing=True)
        start.record(stream)
        return _Timing(kind, number, weight, stack, stream, start, now())

    def _end(self, timing: _Timing) -> None:
        end = torch.cuda.Event(enable_timing=True)
        end.record(timing.stream)
        # If the GPU has already passed the start, it was idle while the host launched. The samples count that time.
        launching = now() - timing.launched if timing.start.query() else 0.0
        self._pending.append((timing, end, launching, now()))
        with self._reading:
            self._read_finished()

    def _read_finished(self) -> None:
        while self._pending and self._pending[0][1].query():
            timing, end, launching, launched = self._pending.popleft()
            # The host may be far ahead of the GPU, so the time of the end is counted on from the one before.
            time, device = launched, timing.stream.device_index
            if self._previous and self._previous[1] == device:
                time = min(max(self._previous[2] + self._previous[0].elapsed_time(end) / 1000, launched), now())
            self._previous = end, device, time
            seconds = max(timing.start.elapsed_time(end) / 1000 - launching, 0)
            row = time, timing.kind, timing.number, seconds, timing.weight, timing.stack
            self._recorder.rows["collective_times"].append(row)

    def _before_flush(self) -> None:
        if self._recorder.is_last_flush and not self._queues.is_capturing():  # the script's own thread makes that one
            with self._reading:
                self._read_finished()
        if self._calls:
            self._first = self._first or now()
            rate = _EARLY_RATE if now() - self._first < _EARLY_SECONDS else _LATER_RATE
            self._chance = min(rate * (now() - self._counted_since) / self._calls, 1.0)
        self._counted_since, self._calls = now(), 0
