"""Runs the user's command so that signals, the terminal and the exit code work as they would without gpuwatch."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from gpuwatch.errors import GpuwatchError

_RELAYED = [
    getattr(signal, f"SIG{n}") for n in ("INT", "TERM", "HUP", "USR1", "USR2", "QUIT") if hasattr(signal, f"SIG{n}")
]
_POLL_SECONDS, _BROADCAST_SECONDS, _GRACE_SECONDS = 0.02, 0.15, 30.0


class Witness:
    """A shell that waits beside the script, in the same process group.

    A terminal, `kill -- -PGID` and Slurm signal every process, and then the script must not get a second copy from
    the launcher. The witness dies of such a signal and so tells it from one sent to the launcher alone. It also
    ends the script if the launcher is killed outright.
    """

    def __init__(self, child: int, command: Sequence[str]) -> None:
        # It carries the command in its arguments so that `pkill -f train.py` reaches it too.
        self._arguments = ["/bin/sh", "-c", 'ulimit -c 0; read _ || kill -KILL "$1"', "gpuwatch", str(child), *command]
        self._start()

    def _start(self) -> None:
        self._shell = subprocess.Popen(
            self._arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def saw_broadcast(self) -> bool:
        try:
            self._shell.wait(_BROADCAST_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self._start()
        return True

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.communicate()


class Child:
    def __init__(self, command: Sequence[str], environment: dict[str, str], directory: Path | None = None) -> None:
        self.started = time.time()
        self.timed_out = self.signalled = False
        self._received: deque[int] = deque()
        # What nohup or the shell has set to be ignored stays ignored, for the script too.
        self._handlers = {
            number: signal.signal(number, lambda number, frame: self._received.append(number))
            for number in _RELAYED
            if signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            # Descriptors that the shell opened for the script, as in `<(...)`, must reach it.
            self._process = subprocess.Popen(command, env=environment, cwd=directory, close_fds=False)
        except OSError as error:
            self.restore_signals()
            raise GpuwatchError(f"cannot run {command[0]}: {error.strerror}") from None
        # Windows sends Ctrl-C to every process of the console, and has no other signal to pass on.
        self._witness = Witness(self._process.pid, command) if os.name == "posix" else None

    def wait(self, stop_after: float | None) -> int:
        """Returns the exit code, or minus the signal that ended it."""
        deadline = time.monotonic() + (stop_after or float("inf"))
        while (code := self._process.poll()) is None:
            time.sleep(_POLL_SECONDS)
            if self._received and self._witness:
                self._relay(self._witness)
            if time.monotonic() > deadline:
                self._stop()
        self.signalled |= bool(self._received)
        if self._witness:
            self._witness.dismiss()
        return code

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _relay(self, witness: Witness) -> None:
        broadcast, self.signalled = witness.saw_broadcast(), True
        numbers = dict.fromkeys(self._received.popleft() for _ in range(len(self._received)))
        for number in () if broadcast else numbers:
            self._process.send_signal(number)

    def _stop(self) -> None:
        """As a scheduler would: SIGTERM, time to save, then SIGKILL."""
        import psutil

        self.timed_out = True
        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        self._process.kill()
        # A shell script passes nothing on to the programs that it started.
        for action, patience in (("terminate", _GRACE_SECONDS), ("kill", 0.0)):
            for process in family:
                with contextlib.suppress(psutil.Error):
                    getattr(process, action)()
            deadline = time.monotonic() + patience
            while (family := list(filter(_is_alive, family))) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)


def _is_alive(process: Any) -> bool:
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def exit_like(code: int) -> NoReturn:
    """Ends this process as the script ended, by the same signal if it was one."""
    if code < 0 and os.name == "posix":
        import resource

        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this core dump would replace the script's
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
