"""gpuwatch compare"""

import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from gpuwatch.commands.options import Ignore, Open, open_in_browser
from gpuwatch.errors import GpuwatchError, log
from gpuwatch.recording.folder import replace_file
from gpuwatch.result import load
from gpuwatch.verdict import progress, relative_path


def compare(
    before: Annotated[Path, typer.Argument(help="The run before the change.", show_default=False)],
    after: Annotated[Path, typer.Argument(help="The run after it.", show_default=False)],
    out: Annotated[Optional[Path], typer.Option(help="The HTML file.", show_default="AFTER/compare.html")] = None,
    ignore: Ignore = None,
    open_report: Open = False,
) -> None:
    """Show what a change fixed, and what it gained."""
    from gpuwatch.analysis.compare import compare as compare_runs
    from gpuwatch.report.html import render_comparison_html
    from gpuwatch.report.terminal import print_comparison

    if out and out.suffix not in (".html", ".htm"):
        raise GpuwatchError(f"--out names the HTML file to write, and {out} does not end in .html")
    with progress("Reading the recordings"):
        comparison = compare_runs(*(load(run, ignore or ()).diagnosis for run in (before, after)))
    print_comparison(comparison, sys.stdout)
    page = out.expanduser() if out else after.expanduser() / "compare.html"
    try:
        replace_file(page, render_comparison_html(comparison))
    except OSError as error:
        raise GpuwatchError(f"cannot write {page}: {error.strerror}") from None
    log(f"the comparison is {relative_path(page)}")
    if open_report:
        open_in_browser(page)
