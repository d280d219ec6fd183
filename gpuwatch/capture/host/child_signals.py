"""Reads from an exception which child processes a signal has ended. Only a process's parent is told that."""

import re
import signal
import subprocess
from collections.abc import Iterator
from typing import Any

_WORKER_KILLED = re.compile(r"DataLoader worker \(pid (\d+)\) is killed by signal: ([^.]+)")


def killed_children(error: BaseException | None) -> Iterator[dict[str, Any]]:
    """Yields the fields of a `Killed` fact for each child."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield from _in_one_error(error)
        error = error.__cause__ or error.__context__


def _in_one_error(error: Any) -> Iterator[dict[str, Any]]:
    kind = type(error).__name__
    if kind == "ChildFailedError":  # from torchrun, which itself sends SIGTERM to the ranks that remain
        failures = list(error.failures.values())
        first = [each for each in failures if each.exitcode != -signal.SIGTERM] or failures
        yield from ({"pid": each.pid, "signal": -each.exitcode} for each in first if each.exitcode < 0)
    elif kind == "SignalException":  # torchrun itself received it
        yield {"signal": int(error.sigval)}
    elif kind == "ProcessExitedException" and error.exit_code < 0:  # from mp.spawn
        yield {"pid": getattr(error, "error_pid", None) or error.pid, "signal": -error.exit_code}
    elif isinstance(error, subprocess.CalledProcessError) and error.returncode < 0:  # as from `accelerate launch`
        yield {"signal": -error.returncode}
    elif match := _WORKER_KILLED.search(str(error)):
        numbers = (each for each in signal.Signals if signal.strsignal(each) == match[2])
        yield from ({"pid": int(match[1]), "signal": int(number), "loader_worker": True} for number in numbers)
