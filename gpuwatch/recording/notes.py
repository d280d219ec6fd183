"""Lets a process that has no recording tell its launcher something. It needs only the standard library."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpuwatch.recording import folder


def new_address(run: Path) -> str:
    """The start of the paths at which one launcher looks for notes."""
    return str(folder.recording_folder(run) / f"note-{os.urandom(6).hex()}-")


def leave(address: str, **fact: Any) -> None:
    """`fact` has the fields of a fact, and its class's name as `type`."""
    with contextlib.suppress(OSError):
        folder.replace_file(Path(address + os.urandom(6).hex()), json.dumps(fact), private=True)


def collect(address: str) -> Iterator[Any]:
    for note in sorted(Path(address).parent.glob(f"{Path(address).name}*")):
        if text := note.read_text():
            note.unlink()
            yield json.loads(text)
