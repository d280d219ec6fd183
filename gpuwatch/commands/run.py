"""gpuwatch run"""

import os
from pathlib import Path
from typing import Annotated, Optional

import typer

from gpuwatch.commands.options import FailOn, Ignore, Open, fail_if_found, open_in_browser, seconds_in
from gpuwatch.errors import log
from gpuwatch.launch import settings
from gpuwatch.launch.child import exit_like
from gpuwatch.launch.command import resolve, short_name
from gpuwatch.launch.folders import open_folder
from gpuwatch.launch.launcher import launch
from gpuwatch.result import Run, known_ids
from gpuwatch.verdict import conclude, relative_path

_MOST_VIRTUAL_GPUS = 64
_RECENT_SECONDS = 600


def run(
    words: Annotated[
        Optional[list[str]],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="A script; or -- and any command.", show_default=False),
    ] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    out: Annotated[
        Optional[Path], typer.Option(help="The run's folder.", show_default="reports/<script>-<time>")
    ] = None,
    virtual_gpus: Annotated[
        Optional[int],
        typer.Option(
            min=1, max=_MOST_VIRTUAL_GPUS, metavar="N", help="A dry run on N virtual GPUs; needs no real one."
        ),
    ] = None,
    run_id: Annotated[
        Optional[str], typer.Option(metavar="ID", help="Launchers with the same id share one run. srun sets it.")
    ] = None,
    stop_after: Annotated[
        Optional[str], typer.Option(metavar="TIME", help="End the job with SIGTERM after 60s, 5m or 1h, and report.")
    ] = None,
    package: Annotated[
        Optional[list[str]],
        typer.Option(
            metavar="NAME",
            help="An installed package that is your own code. Repeat it, or use commas.",
            show_default=False,
        ),
    ] = None,
    fail_on: FailOn = None,
    ignore: Ignore = None,
    open_report: Open = False,
) -> None:
    """Run a script, a module or a command, then say why its GPUs were idle. Options go before the script."""
    command, ignored, seconds = (
        resolve(words or [], module),
        known_ids(ignore or ()),
        seconds_in(stop_after, "--stop-after"),
    )
    path, run_id = open_folder(out, run_id or settings.slurm_step(), short_name(command))
    if virtual_gpus:
        log(f"a dry run on {virtual_gpus} virtual {'GPU' if virtual_gpus == 1 else 'GPUs'}.")
    if package:
        os.environ[settings.PACKAGES] = ",".join(package)
    outcome = launch(command, path, run_id, virtual_gpus or 0, seconds, has_hung=lambda: _has_hung(path))
    if not outcome.is_last:
        log(f"the last launcher to end prints the result. Or run `gpuwatch report {relative_path(path)}`.")
        exit_like(outcome.exit_code)
    result = Run(path, ignored, live=False)
    diagnosis = conclude(result)
    if diagnosis and open_report:
        open_in_browser(result.report_path)
    if outcome.exit_code:
        exit_like(outcome.exit_code)
    fail_if_found(diagnosis, fail_on)


def _has_hung(run: Path) -> bool:
    try:
        return Run(run, live=True, last=_RECENT_SECONDS).diagnosis.hung
    except Exception:  # the job then gets all of its time to save
        return False
