"""One process's capture, from start to end. It waits for the script to import torch."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gpuwatch.capture.process import describe_process, now
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.redaction import redact
from gpuwatch.capture.stacks import Stacks
from gpuwatch.imports import after_import
from gpuwatch.recording.facts import NONE, Raised

if TYPE_CHECKING:
    from gpuwatch.capture.probes import Probes

_KEPT_AT_START, _KEPT_AT_END = 1000, 3000

current: Session | None = None


class Session:
    def __init__(self, run: Path, run_id: str, virtual_gpus: int = 0, models_may_exist: bool = True) -> None:
        global current
        self.recorder = Recorder(run, describe_process(run_id, "script", sys.orig_argv, virtual_gpus))
        self.probes: Probes | None = None
        self.joined = False  # by a watch() inside it
        self._stacks = Stacks()
        self.recorder.definitions = self._stacks.definitions
        current = self
        attach = self.recorder.guard("capture", lambda: self._attach(models_may_exist))
        self.recorder.on_close(after_import("torch", attach))
        self.recorder.start()

    def end(self, error: BaseException | None = None) -> None:
        global current
        current = None
        if error is not None and not isinstance(error, SystemExit):
            self.recorder.guard("the exception", self.note_error)(error)
        self.recorder.close()

    def note_error(self, error: BaseException) -> None:
        message = _abridged(str(error))
        self.recorder.add(
            Raised(
                time=now(),
                kind=type(error).__name__,
                message=message,
                stack=self._stacks.of_traceback(error.__traceback__),
                replica_stack=self.probes.replica_stack(str(error)) if self.probes else NONE,
            )
        )

    def _attach(self, models_may_exist: bool) -> None:
        from gpuwatch.capture.probes import Probes

        self.probes = Probes(self.recorder, self._stacks, models_may_exist)


def _abridged(message: str) -> str:
    """An error from a replica or a worker says at its start where it came from, and at its end what it was."""
    room = _KEPT_AT_START + _KEPT_AT_END
    if len(message) <= room:
        return redact(message)
    # More is redacted than kept, or a cut could part a secret from its name.
    return f"{redact(message[:room])[:_KEPT_AT_START]}\n...\n{redact(message[-room:])[-_KEPT_AT_END:]}"


def _leave_in_child() -> None:
    """A forked child, such as a loader's worker, must run as if gpuwatch had never been there."""
    global current
    if current:
        current.recorder.abandon()
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
