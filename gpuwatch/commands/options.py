"""Options and exit codes that several commands share."""

from __future__ import annotations

import re
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Optional

import typer

from gpuwatch.errors import GpuwatchError, log

if TYPE_CHECKING:
    from gpuwatch.analysis.diagnosis import Diagnosis

BAD_INPUT, FOUND_FAULT = 2, 10
_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


class Level(str, Enum):
    warning = "warning"
    critical = "critical"


# Optional and not `| None`, which older typers cannot read.
FailOn = Annotated[
    Optional[Level],
    typer.Option("--fail-on", help=f"Exit with {FOUND_FAULT} on a crash, or on a finding of this severity or worse."),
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
    if diagnosis is None:
        raise GpuwatchError("--fail-on cannot judge this run, because no report could be made of it")
    severities = ("critical", level.value)
    found = [finding.id for finding in diagnosis.findings if finding.severity in severities]
    if found or diagnosis.crash:
        log(f"--fail-on {level.value}: " + (f"found {', '.join(found)}" if found else "the script crashed"))
        sys.exit(FOUND_FAULT)
    if diagnosis.unjudged:  # a run that was not measured must not pass
        raise GpuwatchError(f"--fail-on cannot judge this run. {diagnosis.unjudged[0]}")


def open_in_browser(page: Path) -> None:
    import webbrowser

    if not webbrowser.open(page.resolve().as_uri()):
        log(f"no browser was found to open {page}")


def seconds_in(text: Optional[str], option: str) -> Optional[float]:
    if text is None:
        return None
    match = re.fullmatch(r"(\d*\.?\d+) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise GpuwatchError(f"{option} takes a time such as 60s, 5m or 1h, not {text!r}")
    return float(match[1]) * _UNITS[match[2]]
