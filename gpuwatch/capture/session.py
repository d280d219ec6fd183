"""One process's capture, from start to end. It waits for the script to import torch."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.process_info import describe_process
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.source_files import name_user_packages
from gpuwatch.capture.host.child_signals import killed_children
from gpuwatch.imports import after_import
from gpuwatch.masking.text import mask_text
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Ended, Fact, Killed, Raised
from gpuwatch.tracebacks import drop_own_frames

if TYPE_CHECKING:
    from gpuwatch.capture.install import Sources

_KEPT_AT_START, _KEPT_AT_END = 1000, 3000

current: Session | None = None


class Session:
    def __init__(
        self, run: Path, run_id: str, virtual_gpus: int = 0, models_may_exist: bool = True, packages: Iterable[str] = ()
    ) -> None:
        global current
        name_user_packages(filter(None, packages))
        self.recorder = Recorder(run, describe_process(run_id, "script", sys.orig_argv, virtual_gpus))
        self.sources: Sources | None = None
        self.joined = False  # by a watch() inside it
        self._ending: list[Fact] = []
        self._exit_code: int | None = None
        current = self

        def start_sources(torch: object) -> None:
            from gpuwatch.capture.install import Sources

            self.sources = Sources(self.recorder, models_may_exist)

        self.recorder.on_close(after_import("torch", self.recorder.guard(sources.CAPTURE, start_sources)))
        self.recorder.start()

    def end(self, error: BaseException | None = None) -> None:
        global current
        current = None
        if error is not None:
            self.recorder.guard(sources.EXCEPTION, self._note_ending)(error)
        for fact in self._ending:
            self.recorder.add(fact)
        self.recorder.close(Ended(time=now(), exit_code=self._exit_code))

    def watch_sys_exit(self) -> None:
        """Notes a SystemExit and its cause, because Python has forgotten both by the time atexit runs."""
        original, note = sys.exit, self.recorder.guard(sources.EXCEPTION, self._note_ending)

        @functools.wraps(original)
        def exit(*args: Any) -> None:
            try:
                original(*args)
            except BaseException as error:
                drop_own_frames(error)
                if threading.current_thread() is threading.main_thread():
                    note(error)
                raise

        self.recorder.patch(sys, "exit", exit)

    def _note_ending(self, error: BaseException) -> None:
        """Keeps only facts, because the exception itself would keep the script's tensors alive."""
        self._ending, self._exit_code = [], None
        if isinstance(error, SystemExit):
            if not error.code:
                return
            self._exit_code = error.code if isinstance(error.code, int) else 1
            # Hydra, mp.spawn and others catch the exception, print it, and exit.
            while isinstance(error, SystemExit) and error.__context__:
                error = error.__context__
        stacks = self.recorder.stacks
        raised = Raised(
            time=now(),
            kind=type(error).__name__,
            message=_abridged(str(error)),
            stack=stacks.of_traceback(error.__traceback__) if error.__traceback__ else stacks.here(),
            replica_stack=self.sources.replica_stack(str(error)) if self.sources else NONE,
        )
        self._ending = [raised, *(Killed(time=now(), **each) for each in killed_children(error))]


def _abridged(message: str) -> str:
    """Keeps both ends: an error from a worker begins with where it came from, and ends with what it was."""
    room = _KEPT_AT_START + _KEPT_AT_END
    if len(message) <= room:
        return mask_text(message)
    # Masking comes first, because a cut could separate a secret from its name.
    return f"{mask_text(message[:room])[:_KEPT_AT_START]}\n...\n{mask_text(message[-room:])[-_KEPT_AT_END:]}"


def _leave_in_child() -> None:
    """A forked child, such as a loader's worker, must run as if gpuwatch had never been there."""
    global current
    if current:
        current.recorder.abandon()
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
