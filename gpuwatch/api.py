"""The Python interface: watch(), start(), stop() and step()."""

from __future__ import annotations

import atexit
import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar, overload

from gpuwatch.capture import session as capture
from gpuwatch.capture.core.process_info import in_notebook
from gpuwatch.errors import GpuwatchError, log
from gpuwatch.launch import settings, startup
from gpuwatch.launch.command import short_name
from gpuwatch.launch.folders import choose_folder
from gpuwatch.recording.folder import REPORTS
from gpuwatch.recording.presence import Presence
from gpuwatch.recording.sources import WRITING
from gpuwatch.result import Run, known_ids
from gpuwatch.verdict import conclude, relative_path

F = TypeVar("F", bound=Callable[..., Any])
Folder = str | os.PathLike[str] | None
_OpenRun = tuple[Run, Callable[[BaseException | None], None]]  # with the function that ends it

_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_started: Watch | None = None


class Watch(contextlib.ContextDecorator):
    def __init__(self, out: Folder, run_id: str | None, ignore: Iterable[str], packages: Iterable[str]) -> None:
        self._out = None if out is None else Path(os.path.expanduser(out))
        self._run_id, self._ignore = run_id, known_ids(ignore)
        self._packages = [packages] if isinstance(packages, str) else list(packages)
        self._open: list[_OpenRun] = []

    def __call__(self, function: F) -> F:
        if hasattr(function, "_modules"):
            raise GpuwatchError("watch() needs no model: write `with gpuwatch.watch():` around the loop")
        if any(test(function) for test in _RUNS_LATER):
            raise GpuwatchError("watch() cannot decorate a generator or an async function: use `with` inside it")
        return super().__call__(function)

    def __enter__(self) -> Run:
        if settings.is_launched():
            startup.begin()
        self._open.append(self._join(capture.current) if capture.current else self._begin())
        return self._open[-1][0]

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._open.pop()[1](error)
        except Exception as own:  # it must not hide the script's exception, or stop the script
            log(f"the recording could not be closed ({type(own).__name__}: {own}).")

    def _join(self, outer: capture.Session) -> _OpenRun:
        run = Run(outer.recorder.run, self._ignore)
        if not outer.joined:
            outer.joined = True
            log(f"already recording to {relative_path(run.path)}. This watch() becomes part of that run.")
        run._flush = outer.recorder.flush
        return run, lambda error: None

    def _begin(self) -> _OpenRun:
        try:
            return self._record()
        except Exception as error:
            log(f"nothing is recorded ({error}). The training is not affected.")
            if capture.current:
                capture.current.end()
            return Run(self._out or REPORTS, self._ignore), lambda error: None

    def _record(self) -> _OpenRun:
        from gpuwatch.capture.host.host_memory import watch_host_memory
        from gpuwatch.capture.nvml.sampler import NvmlSampler

        script = "notebook" if in_notebook() else short_name(sys.orig_argv or ["python"])
        path, run_id = choose_folder(self._out, self._run_id, script)
        run, presence, pid = Run(path, self._ignore), Presence(path), os.getpid()
        session = capture.Session(
            path, run_id, packages=self._packages or os.environ.get(settings.PACKAGES, "").split(",")
        )
        NvmlSampler(session.recorder)
        watch_host_memory(session.recorder)
        session.recorder.before_flush(WRITING, presence.refresh)
        run._flush = session.recorder.flush
        variables = {settings.RUN: str(path), settings.RUN_ID: run_id}
        exported = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(exported)

        def end(error: BaseException | None) -> None:
            if os.getpid() != pid:  # a forked child that leaves the block
                return
            for name in exported:
                os.environ.pop(name, None)
            session.end(error)
            run._flush = None
            # After a crash the launcher kills the other ranks, so none of them will be last.
            if presence.leave(at_once=isinstance(error, (Exception, KeyboardInterrupt))):
                run._live = False
                conclude(run, inline=in_notebook())

        return run, end


@overload
def watch(
    out: Folder = None, *, run_id: str | None = None, ignore: Iterable[str] = (), packages: Iterable[str] = ()
) -> Watch: ...
@overload
def watch(out: F) -> F: ...
def watch(
    out: Any = None, *, run_id: str | None = None, ignore: Iterable[str] = (), packages: Iterable[str] = ()
) -> Any:
    """Records a block, or a function that it decorates; then prints the verdict and writes the report.

    `out` is the run's folder, by default reports/<script>-<time>. Processes that give the same `run_id` share one
    run; the ranks of one job do so by themselves. `ignore` names findings to leave out. `packages` names installed
    packages that are your own code, so that findings point at their lines.
    """
    return Watch(None, run_id, ignore, packages)(out) if callable(out) else Watch(out, run_id, ignore, packages)


def start(
    out: Folder = None, *, run_id: str | None = None, ignore: Iterable[str] = (), packages: Iterable[str] = ()
) -> Run:
    """Begins what watch() does, to end with stop() in another cell or function."""
    global _started
    if _started:
        raise GpuwatchError("gpuwatch.start() was already called: call gpuwatch.stop() first")
    watching = Watch(out, run_id, ignore, packages)
    run, _started = watching.__enter__(), watching
    atexit.register(_stop_at_exit)
    return run


def stop() -> Run:
    """Ends what start() began, and returns the run."""
    return _stop(None)


def _stop(error: BaseException | None) -> Run:
    global _started
    if _started is None:
        raise GpuwatchError("gpuwatch.stop() was called without gpuwatch.start()")
    watching, _started = _started, None
    atexit.unregister(_stop_at_exit)
    run = watching._open[-1][0]
    watching.__exit__(None, error, None)
    return run


def _stop_at_exit() -> None:
    _stop(None if in_notebook() else getattr(sys, "last_value", None))


def step() -> None:
    """Marks the end of a step in a loop that has no optimizer. Outside a watch it does nothing."""
    torch = sys.modules.get("torch")
    if torch and not torch.compiler.is_dynamo_compiling() and capture.current and capture.current.sources:
        capture.current.sources.mark_step()
