"""gpuwatch doctor"""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from gpuwatch.errors import GpuwatchError
from gpuwatch.launch.folders import open_folder
from gpuwatch.launch.launcher import launch
from gpuwatch.result import Run
from gpuwatch.verdict import progress

if TYPE_CHECKING:
    from gpuwatch.analysis.model import Diagnosis

# Starts CUDA, to learn its order of the cards, and makes no context.
_ASK_TORCH = "import torch; torch.cuda.is_available() and torch.cuda.init()"


def examine_machine() -> "Diagnosis":
    with tempfile.TemporaryDirectory() as scratch, progress("Asking torch and the driver"):
        path, run_id = open_folder(Path(scratch), None, "doctor")
        if launch([sys.executable, "-W", "ignore", "-c", _ASK_TORCH], path, run_id, directory=path).exit_code:
            raise GpuwatchError("torch could not be imported, or could not start CUDA: its error is above")
        return Run(path, live=False).diagnosis


def doctor() -> None:
    """Explain this machine: the driver, the torch build, the mask, and which card each CUDA index is."""
    from gpuwatch.analysis.machine import as_machine
    from gpuwatch.report.terminal import print_machine

    print_machine(as_machine(examine_machine()), sys.stdout)
