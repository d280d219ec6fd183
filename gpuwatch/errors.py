"""gpuwatch's messages. Nothing that it prints, or fails to print, may change what the script does."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Iterator

from gpuwatch.printable import one_line


class GpuwatchError(Exception):
    """Bad input: a folder, a recording or an option. The message is one line that names the cause."""


def log(message: str) -> None:
    """Prints a line to stderr. The script's filters could turn a Python warning into an exception."""
    write_to_stderr(f"gpuwatch: {one_line(message)}\n")


def write_to_stderr(text: str) -> None:
    """Bytes that stay in stderr's buffer fail again when Python exits, and turn the script's exit code into 120."""
    stream = sys.stderr
    with contextlib.suppress(Exception), _without_sigpipe():  # stderr may be closed, or the script's own object
        if stream is sys.__stderr__ and stream is not None:
            stream.flush()
            data = text.encode(stream.encoding, "backslashreplace")
            while data:
                data = data[os.write(stream.fileno(), data) :]
        elif not _nobody_reads_stderr():  # the script's object most likely passes the text on to it
            stream.write(text)
            stream.flush()


def _nobody_reads_stderr() -> bool:
    if not hasattr(select, "poll"):
        return False
    poll = select.poll()
    poll.register(2, 0)
    return any(events & select.POLLERR for _, events in poll.poll(0))


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """Python ignores the signal, but some scripts turn it back on, and then a write to a dead pipe would end them."""
    if not hasattr(signal, "sigtimedwait") or signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN:
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        yield
    finally:
        signal.sigtimedwait([signal.SIGPIPE], 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
