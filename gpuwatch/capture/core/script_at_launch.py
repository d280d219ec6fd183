"""The script as it was when Python started. Its author may edit it before it has even imported torch."""

import os
import sys

MAX_SOURCE_BYTES = 1_000_000  # no larger file is recorded
saved: "dict[str, bytes]" = {}  # by real path


def read() -> None:
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    try:
        if os.path.isfile(script) and os.path.getsize(script) <= MAX_SOURCE_BYTES:
            with open(script, "rb") as file:
                saved[os.path.realpath(script)] = file.read()
    except OSError:
        return
