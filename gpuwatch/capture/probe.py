"""The queue probe: many times a second, what the training thread runs and whether each GPU has work."""

from __future__ import annotations

import gc
import itertools
import random
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from types import FrameType

import torch

from gpuwatch.capture.calls import MODULE_CALL
from gpuwatch.capture.devices import PROBE as DEVICES
from gpuwatch.capture.devices import Devices
from gpuwatch.capture.process import now
from gpuwatch.capture.queues import PROBE as QUEUE
from gpuwatch.capture.queues import Queues
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.stacks import Stacks
from gpuwatch.capture.tree import Tree
from gpuwatch.recording.facts import NONE
from gpuwatch.recording.format import ANOMALY_DETECTION, ANOTHER_THREAD_SAVES

PROBE = "stack samples"
_FASTEST, _SLOWEST, _SLOWS_OVER = 0.01, 0.1, 20.0
_STREAMS_PERIOD = 0.05
_CONTEXT_SECONDS = 0.3  # about what making a context takes
_MOST_SPEED_UPS = 20
_KEPT_WAITING = 0.001
_SAVERS = ("torch.serialization", "torch.distributed.checkpoint", "safetensors", "pickle")


class Probe:
    def __init__(self, recorder: Recorder, stacks: Stacks, tree: Tree, devices: Devices, queues: Queues | None) -> None:
        self._recorder, self._stacks, self._tree, self._devices, self._queues = recorder, stacks, tree, devices, queues
        self._thread = threading.get_ident()
        self._thread_steps = False
        self._fast_from, self._speed_ups = now(), 0
        self._recent: deque[tuple[float, int]] = deque(maxlen=32)
        self._callers: set[int] = set()
        self._stacks_seen: set[int] = set()
        self._note_streams = queues and recorder.guard(QUEUE, queues.note_current_streams)
        self._streams_noted = 0.0
        self.on_new_caller: Callable[[], object] = lambda: None

    def start(self) -> None:
        self._recorder.spawn(PROBE, self._run)

    def speed_up(self) -> None:
        """A short run needs many probes; a long one has enough at a lower rate."""
        if self._speed_ups < _MOST_SPEED_UPS:
            self._fast_from, self._speed_ups = now(), self._speed_ups + 1

    def this_thread_trains(self, steps: bool = False) -> None:
        """A thread that steps an optimizer outranks one that only calls a model."""
        if steps or not self._thread_steps:
            self._thread, self._thread_steps = threading.get_ident(), steps
            if self._note_streams and now() - self._streams_noted > _STREAMS_PERIOD:
                self._streams_noted = now()
                self._note_streams()

    def _run(self) -> None:
        recorder, jitter = self._recorder, random.Random()
        ask = self._queues and recorder.guard(QUEUE, self._queues.ask)
        find_contexts = recorder.guard(DEVICES, self._find_contexts)
        while True:
            age = now() - self._fast_from
            period = min(max(_SLOWEST * age / _SLOWS_OVER, _FASTEST), _SLOWEST)
            # Jitter, or the probe would fall in step with the loop and always see the same line.
            delay = period * jitter.uniform(0.5, 1.5)
            due = now() + delay
            if not recorder.sleep(delay):
                return
            time = now()
            stack, module, flags = self._look(late=time - due > _KEPT_WAITING)
            asked, empty = (ask and ask()) or (0, 0)
            recorder.rows["probes"].append((time, max(time - due, 0), stack, module, asked, empty, flags))
            find_contexts(time, stack)

    def _look(self, late: bool) -> tuple[int, int, int]:
        frames = _current_frames()
        del frames[threading.get_ident()]  # our own frame would hold the dict in a cycle, and the script's tensors
        if self._thread not in frames:
            self._thread, self._thread_steps = threading.main_thread().ident or 0, False
        frame = frames.pop(self._thread, None)
        flags = ANOMALY_DETECTION * torch.is_anomaly_enabled()
        if late and any(map(_is_saving, frames.values())):
            flags |= ANOTHER_THREAD_SAVES
        stack = self._stacks.of(frame)
        return stack, self._module_of(frame, stack), flags

    def _module_of(self, frame: FrameType | None, stack: int) -> int:
        while frame and frame.f_code is not MODULE_CALL:
            frame = frame.f_back
        if frame is None:
            return NONE
        if stack not in self._stacks_seen:
            self._stacks_seen.add(stack)
            calls = [each for each, _ in traceback.walk_stack(frame) if each.f_code is MODULE_CALL]
            if (caller := self._stacks.of(calls[-1])) not in self._callers:
                self._callers.add(caller)
                self.on_new_caller()
        module = frame.f_locals.get("self")
        known = self._tree.find(module) if module is not None and "_forward_hooks" in vars(module) else None
        return known.fact.id if known else NONE

    def _find_contexts(self, time: float, stack: int) -> None:
        self._recent.append((time, stack))
        self._devices.find_contexts(self._dominant_stack)

    def _dominant_stack(self) -> int:
        """The line that has taken most of the last moments, as one that makes a context does."""
        # Up to now, and not to the last probe: the driver may have held our question back until it was done.
        time, seconds = now(), defaultdict[int, float](float)
        for (start, _), (end, stack) in itertools.pairwise([*self._recent, (time, self._recent[-1][1])]):
            if end > time - _CONTEXT_SECONDS:
                seconds[stack] += end - start
        return max(seconds, key=seconds.__getitem__, default=NONE)


def _current_frames() -> dict[int, FrameType]:
    # Before Python 3.12, a collection that starts inside this call can deadlock the interpreter.
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _is_saving(frame: FrameType | None) -> bool:
    while frame:
        if "save" in frame.f_code.co_name and str(frame.f_globals.get("__name__")).startswith(_SAVERS):
            return True
        frame = frame.f_back
    return False
