"""Runs the user's command so that signals, the terminal and the exit code work as they would without gpuwatch."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gpuwatch.errors import GpuwatchError

_RELAYED = [
    getattr(signal, f"SIG{n}") for n in ("INT", "TERM", "HUP", "USR1", "USR2", "QUIT") if hasattr(signal, f"SIG{n}")
]
_POLL_SECONDS, _BROADCAST_SECONDS, _GRACE_SECONDS = 0.02, 0.15, 30.0
_HANG_CHECK_SECONDS = 3.0


class Witness:
    """A shell that waits beside the script, in the same process group.

    A terminal, `kill -- -PGID` and Slurm signal every process, and then the script must not get a second copy from
    the launcher. If this shell dies of a signal, the signal was sent to all, and not to the launcher alone. It also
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
        self.timed_out = False
        self._passed_on: set[int] = set()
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

    def wait(self, stop_after: float | None, has_hung: Callable[[], bool]) -> int:
        """Returns the exit code, or minus the signal that ended it."""
        deadline = time.monotonic() + (stop_after or float("inf"))
        while (code := self._process.poll()) is None:
            time.sleep(_POLL_SECONDS)
            if self._received and self._witness:
                self._relay(self._witness)
            if time.monotonic() > deadline:
                self._stop(has_hung)
        self._passed_on.update(self._received)
        if self._witness:
            self._witness.dismiss()
        return code

    def was_asked_to_stop(self, code: int) -> bool:
        if self.timed_out or not self._passed_on or not code:
            return self.timed_out
        # A job may get SIGUSR1 to save a checkpoint, go on, and be killed for another reason a day later.
        only_notified = self._passed_on <= {getattr(signal, f"SIGUSR{n}", None) for n in (1, 2)}
        return not only_notified or not {-code, code - 128}.isdisjoint(self._passed_on)

    def restore_signals(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _relay(self, witness: Witness) -> None:
        broadcast = witness.saw_broadcast()
        numbers = dict.fromkeys(self._received.popleft() for _ in range(len(self._received)))
        self._passed_on.update(numbers)
        for number in () if broadcast else numbers:
            self._process.send_signal(number)

    def _stop(self, has_hung: Callable[[], bool]) -> None:
        """Sends SIGTERM, gives the job time to save, then sends SIGKILL. A job that has hung is killed sooner."""
        import psutil

        self.timed_out, parents = True, {}
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    parents[process] = process.ppid()
        self._process.terminate()
        deadline, next_check = time.monotonic() + _GRACE_SECONDS, time.monotonic() + _HANG_CHECK_SECONDS
        told: set[Any] = set()
        while (alive := list(filter(_is_alive, parents))) or self._process.poll() is None:
            # A shell script dies and passes nothing on. While a parent lives, it decides when its children end.
            living = {each.pid for each in alive} | ({self._process.pid} if self._process.poll() is None else set())
            orphans = {each for each in alive if parents[each] not in living} - told
            _signal_all(orphans, "terminate")
            told |= orphans
            if time.monotonic() > next_check:
                deadline = 0 if has_hung() else deadline
                next_check = time.monotonic() + _HANG_CHECK_SECONDS
            if time.monotonic() > deadline:
                self._process.kill()
                _signal_all(alive, "kill")
                self._process.wait()
                return
            time.sleep(_POLL_SECONDS)


def _signal_all(processes: Iterable[Any], action: str) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            getattr(process, action)()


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

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this core dump would replace the script's
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
