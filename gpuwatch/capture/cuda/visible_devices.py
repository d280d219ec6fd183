"""Records CUDA's environment variables at the time when CUDA reads them, and later changes to the visible devices."""

import functools
import multiprocessing.process
import os
import subprocess
import sys
from typing import Any

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.source_files import is_user_file
from gpuwatch.capture.core.stack_table import callers
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.device_mask import VISIBLE_DEVICES, is_launch_blocking
from gpuwatch.masking import valid_unicode
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, LaunchBlocking, MaskChange, MaskRead

_MAX_CHANGES = 100
_STARTS_HELPERS = ("torch.utils.", *internals.HELPER_MODULES, "platform", "ctypes", "git", "wandb")


class VisibleDevices:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._stacks = recorder, recorder.stacks
        self._watch = functools.partial(watch_calls, recorder, sources.CUDA_SETTINGS)
        self._read = False
        self._latest: MaskChange | None = None
        self._count_devices = internals.CUDA_DEVICE_COUNT.value
        for name in ("putenv", "unsetenv"):
            self._watch(os, name, before=self._changed)
        if torch.cuda.is_initialized():
            self._note_read(NONE)
        else:
            self._watch(*internals.CUDA_DEVICE_COUNT.slot, after=self._cuda_asked)
            self._watch(*internals.CUDA_INIT.slot, after=self._cuda_started)

    def _cuda_started(self, *_: object) -> None:
        self._cuda_asked()
        self._recorder.add(LaunchBlocking(on=is_launch_blocking(os.environ)))

    def _cuda_asked(self, *_: object) -> None:
        if not self._read:
            self._note_read(self._stacks.here())

    def _note_read(self, stack: int) -> None:
        self._read = True
        value = os.environ.get(VISIBLE_DEVICES)
        value = value and valid_unicode(value)
        self._recorder.add(MaskRead(time=now(), mask=value, count=self._count_devices(), stack=stack))

    def _changed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if os.fsdecode(args[0]) != VISIBLE_DEVICES:
            return
        if self._latest is None:
            self._watch(subprocess.Popen, "_execute_child", before=self._child_starts)
            self._watch(multiprocessing.process.BaseProcess, "start", before=self._child_starts)
            self._watch(os, "system", before=self._child_starts)
        number = min(self._latest.id + 1, _MAX_CHANGES) if self._latest else 0
        value = valid_unicode(os.fsdecode(args[1])) if len(args) > 1 else None
        self._latest = MaskChange(id=number, time=now(), mask=value, stack=self._stacks.here())
        self._recorder.add(self._latest)

    def _child_starts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Users do not set the variable for loader workers, or for the commands that libraries run.
        if self._latest and not self._latest.for_child and _started_on_purpose():
            self._latest.for_child = True
            self._recorder.update(self._latest)


def _started_on_purpose() -> bool:
    for frame in callers(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            return True
        if frame.f_code.co_name == "<module>" or frame.f_globals.get("__name__", "").startswith(_STARTS_HELPERS):
            return False
    return False
