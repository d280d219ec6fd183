"""Samples, many times a second, what the script's threads run and whether each GPU has work queued."""

import gc
import random
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from gpuwatch.capture.close_look.other_threads import Helpers
from gpuwatch.capture.close_look.schedule import CloseLook
from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import callers, is_in_package
from gpuwatch.capture.core.threads import own_idents
from gpuwatch.capture.cuda.contexts import CudaContexts
from gpuwatch.capture.cuda.stream_poller import StreamPoller
from gpuwatch.capture.modules.tree import ModuleTree
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE
from gpuwatch.recording.format import ANOMALY_DETECTION, DRIVER_BLOCKS, STACK_SAMPLES

_FASTEST, _SLOWEST, _SLOWS_OVER = 0.01, 0.1, 20.0
_STREAMS_PERIOD = 0.05
_SHORTEST_SLEEP, _BLOCKED_SECONDS = 0.002, 0.5
_MOST_SPEED_UPS = 20
_KEPT_WAITING = 0.001


class _Sample(NamedTuple):
    stack: int
    module: int
    flags: int
    frame: FrameType | None  # the innermost of the stack
    other_threads: dict[int, FrameType]


class StackSampler:
    def __init__(
        self,
        recorder: Recorder,
        tree: ModuleTree,
        contexts: CudaContexts | None,
        queues: StreamPoller | None,
        close_look: CloseLook | None,
    ) -> None:
        self._recorder, self._stacks, self._tree = recorder, recorder.stacks, tree
        self._contexts, self._queues, self._close_look = contexts, queues, close_look
        self._thread = threading.get_ident()
        self._thread_steps = False
        self._fast_from, self._speed_ups = now(), 0
        self._callers: set[int] = set()
        self._stacks_seen = {NONE}
        self._note_streams = queues and recorder.guard(sources.QUEUE, queues.note_current_streams)
        self._streams_noted = 0.0
        self._asking_since: float | None = None
        self._last_taken, self._random, self._helpers = 0.0, random.Random(), Helpers()
        self._module_call: CodeType | None = None
        self._on_new_caller: Callable[[], object] = lambda: None

    def start(self) -> None:
        self._recorder.spawn(sources.STACKS, self._run)
        self._recorder.before_flush(sources.STACKS, self._sample_if_blocked)

    def track_modules(self, on_new_caller: Callable[[], object]) -> None:
        """Notes with each sample which module is running, and reports each new line that calls one."""
        self._module_call, self._on_new_caller = internals.MODULE_CALL.value.__code__, on_new_caller

    def speed_up(self) -> None:
        """A short run needs a high sampling rate. A long one has enough samples at a lower rate."""
        if self._speed_ups < _MOST_SPEED_UPS:
            self._fast_from, self._speed_ups = now(), self._speed_ups + 1

    def this_thread_trains(self, steps: bool = False) -> None:
        """Prefers a thread that steps an optimizer to one that only calls a model."""
        if self._close_look:
            self._close_look.this_thread_trains()
        if steps or not self._thread_steps:
            self._thread, self._thread_steps = threading.get_ident(), steps
            if self._note_streams and now() - self._streams_noted > _STREAMS_PERIOD:
                self._streams_noted = now()
                self._note_streams()

    def _run(self) -> None:
        recorder, time = self._recorder, now()
        ask = self._queues and recorder.guard(sources.QUEUE, self._queues.ask)
        find_contexts = self._contexts and recorder.guard(sources.DEVICES, self._contexts.sampled)
        while True:
            period = min(max(_SLOWEST * (time - self._fast_from) / _SLOWS_OVER, _FASTEST), _SLOWEST)
            # Without jitter, samples could fall in step with the loop and always see the same line.
            wanted = time + period * self._random.uniform(0.5, 1.5)
            # The previous sample may itself have waited for the GIL after each call to the driver.
            overdue, due = max(now() - wanted, 0), max(wanted, now() + _SHORTEST_SLEEP)
            if not recorder.sleep(due - now()):
                return
            time = now()
            late = max(time - due, 0) + overdue
            sample = self._sample()
            in_torch_cuda = late > _KEPT_WAITING and is_in_package(sample.frame, "torch.cuda")
            self._asking_since = time
            asked, empty = (ask and ask()) or (0, 0)
            self._asking_since = None
            self._add((time, late, sample.stack, sample.module, asked, empty, sample.flags))
            if find_contexts:
                find_contexts(time, late, sample.stack, in_torch_cuda)
            if self._close_look:
                is_idle = asked > 0 and asked == empty
                self._close_look.sampled(time, is_idle, sample.stack, sample.frame, self._thread, sample.other_threads)
            del sample  # its frames hold the script's tensors

    def _sample_if_blocked(self) -> None:
        """The driver may not answer for as long as a job hangs, and then the stacks matter most."""
        since = self._asking_since
        if since is not None and now() - since > _BLOCKED_SECONDS and not self._recorder.closing:
            stack, module, flags, *_ = self._sample()
            self._add((now(), 0, stack, module, 0, 0, flags | DRIVER_BLOCKS))

    def _add(self, row: tuple[float, ...]) -> None:
        if row[0] > self._last_taken:
            self._last_taken = row[0]
            self._recorder.rows[STACK_SAMPLES].append(row)

    def _sample(self) -> _Sample:
        frames = _current_frames()
        del frames[threading.get_ident()]  # our own frame would hold the dict in a cycle, and the script's tensors
        for ident in own_idents():
            frames.pop(ident, None)
        if self._thread not in frames:
            self._thread, self._thread_steps = threading.main_thread().ident or 0, False
        frame = frames.pop(self._thread, None)
        stack = self._stacks.of(frame)
        module = self._module_of(frame, stack)
        if frame and frames and (helper := self._helpers.working_for(frame, frames)):
            frame = helper
            stack, module = self._stacks.of(frame, below=stack), self._module_of(frame, NONE)
        flags = ANOMALY_DETECTION * torch.is_anomaly_enabled()
        if self._close_look and self._close_look.transfers:
            flags |= self._close_look.transfers.flags()
        return _Sample(stack, module, flags, frame, frames)

    def _module_of(self, frame: FrameType | None, stack: int) -> int:
        while frame and frame.f_code is not self._module_call:
            frame = frame.f_back
        if frame is None:
            return NONE
        if stack not in self._stacks_seen:
            self._stacks_seen.add(stack)
            calls = [each for each in callers(frame) if each.f_code is self._module_call]
            if (caller := self._stacks.of(calls[-1])) not in self._callers:
                self._callers.add(caller)
                self._on_new_caller()
        module = frame.f_locals.get("self")
        record = self._tree.find(module) if module is not None and internals.is_built_module(module) else None
        return record.fact.id if record else NONE


def _current_frames() -> dict[int, FrameType]:
    # Before Python 3.12, a collection that starts inside this call can deadlock the interpreter.
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()
