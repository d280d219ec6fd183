"""Ends a run: writes its report and prints the verdict. Nothing that goes wrong here reaches the script."""

from __future__ import annotations

import contextlib
import io
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gpuwatch.errors import log, write_to_stderr
from gpuwatch.recording.folder import REPORT_HTML
from gpuwatch.result import Run

if TYPE_CHECKING:
    from gpuwatch.analysis.diagnosis import Diagnosis


def conclude(run: Run, inline: bool = False) -> Diagnosis | None:
    state = random.getstate()  # importing rich uses the script's random generator
    try:
        with progress("Writing the report"):
            diagnosis = run.diagnosis
            written = try_to_write(run)
        if inline:
            run._ipython_display_()
        else:
            print_to_stderr(diagnosis)
    except Exception as error:
        log(f"no report could be made of {relative_path(run.path)}: {error}")
        return None
    finally:
        random.setstate(state)
    if written:
        log(f"the report is {relative_path(run.path / REPORT_HTML)}")
    return diagnosis


def try_to_write(run: Run) -> bool:
    """The verdict is worth printing even on a full disk."""
    try:
        run.write_report()
    except OSError as error:
        log(f"cannot write the report to {relative_path(run.path)}: {error.strerror}")
        return False
    return True


@contextlib.contextmanager
def progress(what: str) -> Iterator[None]:
    """On a terminal, shows a line of progress and erases it afterwards."""
    on_terminal = _stderr_is_a_terminal()
    if on_terminal:
        write_to_stderr(f"{what}...")
    try:
        yield
    finally:
        if on_terminal:
            write_to_stderr(f"\r{' ' * (len(what) + 3)}\r")


def print_to_stderr(diagnosis: Diagnosis) -> None:
    from gpuwatch.report.terminal import print_verdict

    page = _Page()
    print_verdict(diagnosis, page)
    write_to_stderr(page.getvalue())


class _Page(io.StringIO):
    """Takes the place of stderr, because rich would exit the process if it wrote to a closed pipe."""

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(sys.stderr, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return _stderr_is_a_terminal()


def _stderr_is_a_terminal() -> bool:
    try:
        return bool(sys.stderr.isatty())
    except Exception:  # it may be closed, or the script's own object
        return False


def relative_path(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return str(path.relative_to(os.getcwd()))
    return str(path)
