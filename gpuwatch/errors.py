"""How gpuwatch speaks up when something is wrong."""

import contextlib
import sys

from gpuwatch.printable import one_line


class GpuwatchError(Exception):
    """Bad input: a folder, a recording or an option. The message is one line that names the cause."""


def say(message: str) -> None:
    """Prints a line to stderr. Not a Python warning, which the script's filters could turn into an exception."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed stderr
        sys.stderr.write(f"gpuwatch: {one_line(message)}\n")
        sys.stderr.flush()
