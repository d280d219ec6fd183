"""What a launcher, or a watch, tells the processes below it through their environment."""

import os

from gpuwatch import virtual

RUN = "GPUWATCH_RUN"
RUN_ID = "GPUWATCH_RUN_ID"
VIRTUAL_GPUS = "GPUWATCH_VIRTUAL_GPUS"
NOTES = "GPUWATCH_NOTES"
PACKAGES = "GPUWATCH_PACKAGES"  # installed packages that are the user's own code, with commas between them
BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def child_environment(run: str, run_id: str, virtual_gpus: int, notes: str) -> dict[str, str]:
    python_path = os.pathsep.join(filter(None, (BOOT, os.environ.get("PYTHONPATH"))))
    own = {"PYTHONPATH": python_path, RUN: run, RUN_ID: run_id, VIRTUAL_GPUS: str(virtual_gpus), NOTES: notes}
    return {**(virtual.ENVIRONMENT if virtual_gpus else {}), **os.environ, **own}


def is_launched() -> bool:
    return VIRTUAL_GPUS in os.environ


def slurm_step() -> str | None:
    """An id that the tasks of one srun share. A step of one task may be a shell that starts many runs."""
    job, step = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS")
    if not job or not step or tasks == "1":
        return None
    return "-".join(filter(None, ("slurm", job, step, os.environ.get("SLURM_RESTART_COUNT"))))
