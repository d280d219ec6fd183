"""Ends a run: writes its report and prints the verdict. Nothing that goes wrong here reaches the script."""

from __future__ import annotations

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpuwatch.errors import say
from gpuwatch.recording.folder import REPORT_HTML
from gpuwatch.result import Run

if TYPE_CHECKING:
    from gpuwatch.analysis.model import Diagnosis


def conclude(run: Run, inline: bool = False) -> Diagnosis | None:
    state = random.getstate()  # importing rich draws from the script's generator
    try:
        with progress("Writing the report"):
            diagnosis = run.diagnosis
            written = try_to_write(run)
        if inline:
            run._ipython_display_()
        else:
            from gpuwatch.report.terminal import print_verdict

            print_verdict(diagnosis, sys.stderr)
    except Exception as error:
        say(f"no report could be made of {shown(run.path)}: {error}")
        return None
    finally:
        random.setstate(state)
    if written:
        say(f"the report is {shown(run.path / REPORT_HTML)}")
    return diagnosis


def try_to_write(run: Run) -> bool:
    """The verdict is worth printing even on a full disk."""
    try:
        run.write_report()
    except OSError as error:
        say(f"cannot write the report to {shown(run.path)}: {error.strerror}")
        return False
    return True


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    if sys.stderr is not sys.__stderr__ or not os.isatty(2):  # a script's own stream may lack isatty()
        yield
        return
    from rich.console import Console

    with Console(stderr=True, force_jupyter=False).status(what):
        yield


def shown(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(os.getcwd()))
    return str(path)
