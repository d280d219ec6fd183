"""Chooses a run's folder, so that all the ranks of a job choose the same one without communicating."""

import contextlib
import multiprocessing
import os
import platform
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from gpuwatch.errors import GpuwatchError, log
from gpuwatch.launch import settings
from gpuwatch.recording import folder
from gpuwatch.recording.presence import is_over, shared_default_folder

_watches: Counter[str] = Counter()


def choose_folder(out: Path | None, run_id: str | None, script: str) -> tuple[Path, str]:
    """Returns the opened folder and the run's id. If `out` cannot be used, it chooses another folder."""
    job = None if run_id else _job()
    if job and settings.RUN in os.environ:
        # Lightning's rank 0 starts the others from inside its own watch.
        return Path(os.environ[settings.RUN]), os.environ[settings.RUN_ID]
    if job:
        _watches[job] += 1
        job = f"{job}#{_watches[job]}"
    shared_id = folder.digest(job) if job else run_id or _new_id()
    if out:
        try:
            return _open_or_number(out, shared_id, is_a_rank=bool(job))
        except GpuwatchError as error:
            log(f"{error}.")
    if job:

        def open_in(reports: Path) -> Path:
            return folder.open_run(shared_default_folder(reports, script, job), shared_id)

        return _open_default(open_in, log_path=bool(out)), shared_id
    return open_folder(None, run_id, script, log_path=bool(out))


def open_folder(out: Path | None, run_id: str | None, script: str, log_path: bool = False) -> tuple[Path, str]:
    new_id = run_id or _new_id()

    def open_in(reports: Path) -> Path:
        if run_id:
            return folder.open_run(reports / f"{folder.file_name(script)}-{folder.file_name(run_id)}", run_id)
        return folder.open_new_run(reports, script, new_id)

    return folder.open_run(out.expanduser(), new_id) if out else _open_default(open_in, log_path), new_id


def _open_or_number(out: Path, run_id: str, is_a_rank: bool) -> tuple[Path, str]:
    """Opens `out`, or else the first free one of out-2, out-3 and so on. Every rank gets the same."""
    restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    number, run = 1, out
    while True:
        # An earlier job may have had the same address, and so the same id.
        with contextlib.suppress(folder.FolderTakenError):
            if not is_a_rank or restarted or not is_over(run):
                opened = folder.open_run(run, run_id)
                break
        number += 1
        run = Path(f"{out.resolve()}-{number}")
    if number > 1:
        log(f"{out} already holds another run, so this one is recorded in {run}.")
    return opened, run_id


def _open_default(open_in: Callable[[Path], Path], log_path: bool) -> Path:
    """Under ./reports, or if that cannot be written, in the user's cache or in a temporary folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    try:
        run = open_in(folder.REPORTS)
    except folder.FolderTakenError:
        raise
    except GpuwatchError as error:
        log(f"{error}.")
        try:
            run, log_path = open_in(Path(cache, "gpuwatch")), True
        except GpuwatchError:
            run, log_path = open_in(Path(tempfile.mkdtemp(prefix="gpuwatch-"))), True
    if log_path:
        log(f"this run is recorded in {run}.")
    return run


def _new_id() -> str:
    return os.urandom(8).hex()


def _job() -> str | None:
    """Returns a key that all the ranks of this job share, or None if this process is not a rank."""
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
