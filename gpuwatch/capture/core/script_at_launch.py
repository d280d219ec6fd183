"""The script as it was when Python started. Its author may edit it before it has even imported torch."""

import os
import sys

#: Its bytes, by its real path.
saved: "dict[str, bytes]" = {}


def read() -> None:
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    try:
        if os.path.isfile(script) and os.path.getsize(script) < 1_000_000:
            with open(script, "rb") as file:
                saved[os.path.realpath(script)] = file.read()
    except OSError:
        return
