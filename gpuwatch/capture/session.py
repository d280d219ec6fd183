"""One process's capture, from start to end. It waits for the script to import torch."""

from __future__ import annotations

import functools
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpuwatch.capture.core.process_info import describe_process, now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import StackTable
from gpuwatch.capture.host.child_signals import killed_children
from gpuwatch.imports import after_import
from gpuwatch.masking.text import mask_text
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Ended, Fact, Killed, Raised
from gpuwatch.recording.writer import Row
from gpuwatch.tracebacks import drop_own_frame

if TYPE_CHECKING:
    from gpuwatch.capture.install import Sources

_KEPT_AT_START, _KEPT_AT_END = 1000, 3000

current: Session | None = None


class Session:
    def __init__(self, run: Path, run_id: str, virtual_gpus: int = 0, models_may_exist: bool = True) -> None:
        global current
        self.recorder = Recorder(run, describe_process(run_id, "script", sys.orig_argv, virtual_gpus))
        self.sources: Sources | None = None
        self.joined = False  # by a watch() inside it
        self._stacks = StackTable()
        self._ending: list[Fact] = []
        self._exit_code: int | None = None
        self.recorder.definitions = self._definitions
        current = self
        attach = self.recorder.guard(sources.CAPTURE, lambda: self._attach(models_may_exist))
        self.recorder.on_close(after_import("torch", attach))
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
        """For a session that ends in atexit. By then Python has forgotten a SystemExit and the error behind it."""
        original, note = sys.exit, self.recorder.guard(sources.EXCEPTION, self._note_ending)

        @functools.wraps(original)
        def exit(*args: Any) -> None:
            try:
                original(*args)
            except BaseException as error:
                drop_own_frame(error)
                if threading.current_thread() is threading.main_thread():
                    note(error)
                raise

        def restore() -> None:
            if sys.exit is exit:
                sys.exit = original

        sys.exit = exit  # type: ignore[assignment]
        self.recorder.on_close(restore)

    def _note_ending(self, error: BaseException) -> None:
        """As facts, since the exception itself would keep the script's tensors alive."""
        self._ending, self._exit_code = [], None
        if isinstance(error, SystemExit):
            if not error.code:
                return
            self._exit_code = error.code if isinstance(error.code, int) else 1
            # Hydra, mp.spawn and others catch the exception, print it, and exit.
            while isinstance(error, SystemExit) and error.__context__:
                error = error.__context__
        raised = Raised(
            time=now(),
            kind=type(error).__name__,
            message=_abridged(str(error)),
            stack=self._stacks.of_traceback(error.__traceback__) if error.__traceback__ else self._stacks.here(),
            replica_stack=self.sources.replica_stack(str(error)) if self.sources else NONE,
        )
        self._ending = [raised, *(Killed(time=now(), **each) for each in killed_children(error))]

    def _definitions(self) -> tuple[list[Fact], dict[str, list[Row]]]:
        """Reading the script's files may have shown more secrets, which its exception must not hold either."""
        definitions = self._stacks.definitions()
        for fact in self._ending:
            if isinstance(fact, Raised):
                fact.message = mask_text(fact.message)
        return definitions

    def _attach(self, models_may_exist: bool) -> None:
        from gpuwatch.capture.install import Sources

        self.sources = Sources(self.recorder, self._stacks, models_may_exist)


def _abridged(message: str) -> str:
    """An error from a replica or a worker says at its start where it came from, and at its end what it was."""
    room = _KEPT_AT_START + _KEPT_AT_END
    if len(message) <= room:
        return mask_text(message)
    # More is masked than kept, or a cut could part a secret from its name.
    return f"{mask_text(message[:room])[:_KEPT_AT_START]}\n...\n{mask_text(message[-room:])[-_KEPT_AT_END:]}"


def _leave_in_child() -> None:
    """A forked child, such as a loader's worker, must run as if gpuwatch had never been there."""
    global current
    if current:
        current.recorder.abandon()
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
