"""gpuwatch doctor"""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuwatch.errors import GpuwatchError
from gpuwatch.launch.folders import open_folder
from gpuwatch.launch.launcher import launch
from gpuwatch.result import Run
from gpuwatch.verdict import progress

if TYPE_CHECKING:
    from gpuwatch.analysis.diagnosis import Diagnosis, GpuSummary

# Starts CUDA, to learn its order of the GPUs, and makes no context.
_ASK_TORCH = "import torch; torch.cuda.is_available() and torch.cuda.init()"


def examine_machine() -> "Diagnosis":
    with tempfile.TemporaryDirectory() as scratch, progress("Asking torch and the driver"):
        path, run_id = open_folder(Path(scratch), None, "doctor")
        if launch([sys.executable, "-W", "ignore", "-c", _ASK_TORCH], path, run_id, directory=path).exit_code:
            raise GpuwatchError("torch could not be imported, or could not start CUDA: its error is above")
        return Run(path, live=False).diagnosis


def doctor(
    test: Annotated[
        bool, typer.Option("--test", help="Check gpuwatch's own measurements on a GPU. It takes under a minute.")
    ] = False,
) -> None:
    """Explain this machine: the driver, the torch build, the visible GPUs, and which GPU each CUDA index is."""
    from gpuwatch.analysis.views.doctor import as_machine, usable_gpus
    from gpuwatch.report.terminal import print_machine

    diagnosis = examine_machine()
    if test:
        _test(as_machine(diagnosis), usable_gpus(diagnosis))
    else:
        print_machine(as_machine(diagnosis), sys.stdout)


def _test(machine: "Diagnosis", usable: "list[GpuSummary]") -> None:
    from gpuwatch.report.selftest import render_selftest
    from gpuwatch.selftest import Check
    from gpuwatch.selftest.runner import run_checks

    # Uses the last free GPU, because an unwanted context would appear on the first.
    gpu = max(reversed(usable), key=lambda each: not each.held_by_others, default=None)
    if gpu is None:
        why = " ".join([machine.headline, *(finding.title for finding in machine.findings)])
        checks = [Check("A usable GPU", False, why)]
    else:
        with progress(f"Testing on {gpu.title}"):
            checks = run_checks(gpu.cuda_index or 0)
    sys.stdout.write(render_selftest(machine, gpu, checks))
    if not all(check.passed for check in checks):
        raise typer.Exit(1)
