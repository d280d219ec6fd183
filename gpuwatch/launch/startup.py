"""Starts capture inside a process of `gpuwatch run`, once the script has imported torch."""

from __future__ import annotations

import os
import sys
import time

from gpuwatch.capture.core import internals, script_at_launch
from gpuwatch.imports import after_import
from gpuwatch.launch import settings
from gpuwatch.recording import sources
from gpuwatch.tracebacks import drop_own_frames

TYPE_CHECKING = False  # importing `typing` here would delay every script
if TYPE_CHECKING:
    from typing import Any

_LAUNCHERS = ("torchrun", "accelerate", "torch.distributed.run", "torch.distributed.launch")
_triggers: list[tuple[Any, str, Any]] = []


def wait_for_torch() -> None:
    if settings.is_launched():
        script_at_launch.read()
        after_import("torch", _torch_imported)


def _torch_imported(torch: object) -> None:
    if count := int(os.environ[settings.VIRTUAL_GPUS]):
        _install_virtual_gpus(count)
    if _is_helper():
        import atexit

        atexit.register(_report_killed_children)
        _wait_until_it_trains()
    else:
        begin(models_may_exist=False)


def _install_virtual_gpus(count: int) -> None:
    """If this fails, the script must stop. Otherwise it would train on the CPU, or on a real GPU."""
    from gpuwatch import virtual

    try:
        virtual.install(count)
    except Exception as error:
        why = f"virtual GPUs do not work with this torch ({type(error).__name__}: {error})"
        _not_recorded(why)
        raise SystemExit(f"gpuwatch: the dry run cannot start, because {why}.") from None
    virtual.on_context_created(_context_made)


def begin(models_may_exist: bool = True) -> None:
    import atexit
    import multiprocessing.util
    from pathlib import Path

    from gpuwatch.errors import log

    _remove_triggers()
    try:
        from gpuwatch.capture import session as capture

        if capture.current:  # the script's own watch() came before its `import torch`
            return
        run, run_id, virtual_gpus = (os.environ[n] for n in (settings.RUN, settings.RUN_ID, settings.VIRTUAL_GPUS))
        session = capture.Session(
            Path(run), run_id, int(virtual_gpus), models_may_exist, os.environ.get(settings.PACKAGES, "").split(",")
        )
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError):
            why = f"the script's Python has no `{error.name}`. Install gpuwatch in that environment too"
        _not_recorded(why)
        log(f"process {os.getpid()} is not recorded ({why}). The training is not affected.")
        return

    def end() -> None:
        session.end(getattr(sys, "last_value", None) or sys.exc_info()[1])

    session.watch_sys_exit()
    atexit.register(end)
    if multiprocessing.parent_process():  # it will leave through os._exit
        multiprocessing.util.Finalize(None, end, exitpriority=-100)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_wait_until_it_trains)


def _not_recorded(why: str) -> None:
    _tell_launcher(type="Missing", what=sources.CAPTURE, why=why, failed=True)


def _report_killed_children() -> None:
    """Only torchrun learns which signal ended a rank, and torchrun itself is not recorded."""
    if error := getattr(sys, "last_value", None):
        from gpuwatch.capture.host.child_signals import killed_children

        for details in killed_children(error):
            _tell_launcher(type="Killed", time=time.time(), **details)


def _tell_launcher(**fact: Any) -> None:
    from gpuwatch.recording import notes

    if address := os.environ.get(settings.NOTES):
        notes.leave(address, **fact)


def _is_helper() -> bool:
    """True for launchers, compile workers and children of multiprocessing, which usually do not train."""
    words = [word for word in sys.orig_argv[1:] if not word.startswith("-")] or [""]
    return (
        os.path.basename(words[0]) in _LAUNCHERS
        or "compile_worker" in words[0]
        or words[0].startswith(("from multiprocessing", "import sys; from multiprocessing", "accelerate."))
    )


def _wait_until_it_trains() -> None:
    """Delays capture until this process starts CUDA or joins a process group."""
    _remove_triggers()
    for owner, name in (place.slot for place in (internals.CUDA_INIT, internals.GROUP_JOINED) if place.exists):
        _triggers.append((owner, name, getattr(owner, name)))
        setattr(owner, name, _trigger(owner, name))


def _trigger(owner: Any, name: str) -> Any:
    def triggered(*args: Any) -> Any:
        _remove_triggers()
        if sys.modules["torch"].utils.data.get_worker_info() is None:
            begin()
        try:
            return getattr(owner, name)(*args)
        except BaseException as error:
            drop_own_frames(error)
            raise

    return triggered


def _remove_triggers() -> None:
    while _triggers:
        setattr(*_triggers.pop())


def _context_made(index: int) -> None:
    capture: Any = sys.modules.get("gpuwatch.capture.session")
    if capture and capture.current and capture.current.sources:
        capture.current.sources.context_made(index)
