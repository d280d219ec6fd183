"""Says why your GPU is idle: the cause, the line and the fix."""

from __future__ import annotations

__all__ = ["Finding", "GpuwatchError", "Run", "load", "start", "step", "stop", "watch"]
__version__ = "0.1.0"

# Every Python that `gpuwatch run` starts imports this file, so it imports nothing until asked.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuwatch.analysis.diagnosis import Finding
    from gpuwatch.api import start, step, stop, watch
    from gpuwatch.errors import GpuwatchError
    from gpuwatch.result import Run, load

_HOMES = {"Finding": "analysis.diagnosis", "GpuwatchError": "errors", "Run": "result", "load": "result"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpuwatch' has no attribute {name!r}")
    from importlib import import_module

    globals()[name] = getattr(import_module(f"gpuwatch.{_HOMES.get(name, 'api')}"), name)
    return globals()[name]
