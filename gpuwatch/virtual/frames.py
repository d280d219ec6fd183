"""Keeps this package's frames out of the script's tracebacks and warnings."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

from torch.overrides import handle_torch_function

from gpuwatch.tracebacks import drop_own_frames

_Function = TypeVar("_Function", bound=Callable[..., Any])

_PACKAGE = os.path.dirname(__file__) + os.sep
_DISPATCHER = handle_torch_function.__code__


def hidden(function: _Function) -> _Function:
    """Hides our frames from tracebacks. Use it on each function that torch or the script calls."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise

    return cast(_Function, call)


def _as_on_cuda(stack: list[FrameType]) -> list[FrameType]:
    """Removes the frames that the mode adds, including the second entry into a torch function written in Python."""
    kept = []
    frames = iter(stack)
    for frame in frames:
        if frame.f_code is _DISPATCHER:
            next(frames, None)
        elif not frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(frame)
    return kept


def _redirect(warning: warnings.WarningMessage, innermost: FrameType) -> bool:
    """Warns again, from the frame that the same `stacklevel` reaches on CUDA. Returns whether there is one."""
    stack = [frame for frame, _ in traceback.walk_stack(innermost)]
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack]
    if (warning.filename, warning.lineno) not in places:
        return False
    level = places.index((warning.filename, warning.lineno))
    callers = _as_on_cuda(stack)
    if not callers:
        return False
    # Python shows a warning once for each line. Many lines of the script share this one, so it must not count.
    stack[level].f_globals.get("__warningregistry__", {}).clear()
    caller = callers[min(level, len(callers) - 1)]
    warnings.warn_explicit(
        warning.message,
        warning.category,
        caller.f_code.co_filename,
        caller.f_lineno,
        module=caller.f_globals.get("__name__", "<string>"),
        registry=caller.f_globals.setdefault("__warningregistry__", {}),
    )
    return True


def install() -> None:
    # The one hook that sees every warning: scripts, logging and catch_warnings all replace `showwarning`.
    show = vars(warnings)["_showwarnmsg"]

    def show_at_caller(warning: warnings.WarningMessage) -> None:
        misplaced = warning.filename.startswith(_PACKAGE) or warning.filename == _DISPATCHER.co_filename
        if not (misplaced and _redirect(warning, sys._getframe(2))):
            show(warning)

    vars(warnings)["_showwarnmsg"] = hidden(show_at_caller)
