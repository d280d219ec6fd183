"""Chooses a run's folder, so that all the ranks of a job choose the same without talking."""

from __future__ import annotations

import multiprocessing
import os
import platform
import sys
import traceback
from collections import Counter
from pathlib import Path

from gpuwatch.launch import settings
from gpuwatch.recording import folder
from gpuwatch.recording.presence import is_over, shared_default_folder

_watches: Counter[str] = Counter()


def choose_folder(out: Path | None, run_id: str | None, script: str) -> tuple[Path, str]:
    """Returns the opened folder and the run's id."""
    job = _job()
    if job and not run_id and settings.RUN in os.environ:
        # Lightning's rank 0 starts the others from inside its own watch.
        return Path(os.environ[settings.RUN]), os.environ[settings.RUN_ID]
    if run_id or not job:
        return open_folder(out, run_id, script)
    _watches[job] += 1
    job = f"{job}#{_watches[job]}"
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if out and is_over(out) and not restarted:  # an earlier job may have had the same address
        raise folder.taken(out)
    return folder.open_run(out or shared_default_folder(script, job), folder.digest(job)), folder.digest(job)


def open_folder(out: Path | None, run_id: str | None, script: str) -> tuple[Path, str]:
    if run_id:
        default = folder.REPORTS / f"{folder.file_name(script)}-{folder.file_name(run_id)}"
        return folder.open_run(out or default, run_id), run_id
    run_id = os.urandom(8).hex()
    return folder.open_run(out, run_id) if out else folder.open_new_run(script, run_id), run_id


def _job() -> str | None:
    """What all the ranks of this job know alike, or None if this process is no rank."""
    variables = os.environ
    if step := settings.slurm_step():
        return step
    address = variables.get("MASTER_ADDR", "")
    if variables.get("TORCHELASTIC_RUN_ID", "none") != "none":
        return f"{variables['TORCHELASTIC_RUN_ID']}@{address}"
    parent = multiprocessing.parent_process()
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    distributed = sys.modules.get("torch.distributed")
    in_group = bool(distributed and distributed.is_available() and distributed.is_initialized())
    if parent and (in_group or "torch.multiprocessing.spawn" in callers):
        return f"{platform.node()}:{parent.pid}"
    if in_group or (variables.get("WORLD_SIZE", "1") != "1" and {"RANK", "LOCAL_RANK"} & variables.keys()):
        return f"{address}:{variables.get('MASTER_PORT') or os.getppid()}"
    return None
