"""Options and exit codes that several commands share."""

from __future__ import annotations

import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from gpuwatch.errors import GpuwatchError, say

if TYPE_CHECKING:
    from gpuwatch.analysis.model import Diagnosis

BAD_INPUT, FOUND_FAULT = 2, 10


class Level(str, Enum):
    warning = "warning"
    critical = "critical"


# Optional and not `| None`, which older typers cannot read.
FailOn = Annotated[
    Optional[Level],
    typer.Option("--fail-on", help=f"Exit with {FOUND_FAULT} if there is a finding of this severity or worse."),
]
Ignore = Annotated[
    Optional[list[str]],
    typer.Option(
        "--ignore", metavar="ID", help="Leave this finding out. Repeat it, or use commas.", show_default=False
    ),
]
Open = Annotated[bool, typer.Option("--open", help="Open the HTML in a browser.")]


def fail_if_found(diagnosis: Diagnosis | None, level: Level | None) -> None:
    if level is None:
        return
    # A check that could not look must not pass.
    if diagnosis is None or not any("torch" in host.facts for host in diagnosis.hosts):
        raise GpuwatchError("--fail-on cannot judge this run: nothing was recorded of a process that uses torch")
    severities = ("critical", level.value)
    if found := [finding.id for finding in diagnosis.findings if finding.severity in severities]:
        say(f"--fail-on {level.value}: found {', '.join(found)}")
        sys.exit(FOUND_FAULT)


def open_in_browser(page: Path) -> None:
    import webbrowser

    if not webbrowser.open(page.resolve().as_uri()):
        say(f"no browser was found to open {page}")
