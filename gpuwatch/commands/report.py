"""gpuwatch report"""

import sys
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Optional

import typer

from gpuwatch.commands.options import FailOn, Ignore, Open, fail_if_found, open_in_browser, seconds_in
from gpuwatch.errors import log
from gpuwatch.recording.folder import REPORT_HTML
from gpuwatch.result import load
from gpuwatch.verdict import print_to_stderr, progress, relative_path, try_to_write


class Format(str, Enum):
    html = "html"
    markdown = "markdown"
    json = "json"
    trace = "trace"


def report(
    run: Annotated[
        Path, typer.Argument(help="A run's folder: finished, crashed or still running.", show_default=False)
    ],
    output_format: Annotated[
        Format, typer.Option("--format", help="html is written into the folder; the others go to stdout.")
    ] = Format.html,
    last: Annotated[
        Optional[str], typer.Option(metavar="TIME", help="Judge only the last 90s, 10m or 2h of the run.")
    ] = None,
    fail_on: FailOn = None,
    ignore: Ignore = None,
    open_report: Open = False,
) -> None:
    """Rebuild the report of a run from its recording. Needs no GPU."""
    with progress("Reading the recording"):
        result = load(run, ignore or (), last=seconds_in(last, "--last"))
        diagnosis = result.diagnosis
    if output_format is Format.html:
        written = try_to_write(result)
        print_to_stderr(diagnosis)
        if not written:
            raise typer.Exit(1)
        log(f"the report is {relative_path(result.path / REPORT_HTML)}")
    else:
        name = output_format.value
        text = getattr(import_module(f"gpuwatch.report.formats.{name}"), f"render_{name}")(diagnosis)
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.flush()
    if open_report:
        open_in_browser(result.report_path)
    fail_if_found(diagnosis, fail_on)
