"""Describes this process, without torch."""

import os
import platform
import socket
import sys
from collections.abc import Sequence
from typing import Any, Literal

from gpuwatch import __version__
from gpuwatch.capture.core import cgroups
from gpuwatch.capture.core.clock import now
from gpuwatch.masking import valid_unicode
from gpuwatch.masking.command import mask_command
from gpuwatch.recording.facts import ProcessInfo

RECORDED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "OMP_NUM_THREADS",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_PROCID",
)


def describe_process(
    run_id: str, role: Literal["launcher", "script"], command: Sequence[str], virtual_gpus: int
) -> ProcessInfo:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return ProcessInfo(
        run_id=run_id,
        role=role,
        host=socket.gethostname(),
        pid=os.getpid(),
        started=now(),
        command=mask_command(command),
        directory=valid_unicode(os.getcwd()),
        environment={name: valid_unicode(os.environ[name]) for name in RECORDED_VARIABLES if name in os.environ},
        versions={
            "gpuwatch": __version__,
            "Python": platform.python_version(),
            "System": f"{platform.system()} {platform.release()}",
        },
        virtual_gpus=virtual_gpus,
        notebook=in_notebook(),
        cores=len(cores),
        first_core=min(cores),
        quota=cgroups.cpu_quota(),
    )


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def cell_number(path: str) -> int | None:
    return getattr(_shell().compile, "_filename_map", {}).get(path) if _shell() else None
