"""Reads the variables of a frame that another thread is running, without keeping any of them alive.

Before Python 3.13, `f_locals` is a copy that stays with the frame, and would hold on to the script's tensors. So it is
emptied again. But after each call of a debugger or a profiler, Python writes that copy back into the frame, and an
empty one would delete the variables. Python 3.11 and 3.12 can be told not to do so. Python 3.10 cannot.
"""

import ctypes
import functools
import inspect
import operator
import sys
from types import FrameType
from typing import Any

_USES_ITS_LOCALS = {"locals", "vars", "exec", "eval"}
_OUR_REFERENCES = 3  # the frame's, our variable's, and the argument of getrefcount()


def read_variables(frame: FrameType, names: list[str], is_traced: bool) -> dict[str, Any] | None:
    """None where they cannot be read safely."""
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        scope = frame.f_locals
    elif _USES_ITS_LOCALS.intersection(frame.f_code.co_names) or (
        sys.version_info < (3, 11) and (is_traced or frame.f_trace)
    ):
        return None
    else:
        scope = _take_locals(frame)
    return {name: scope[name] if name in scope else frame.f_globals.get(name) for name in names}


def _take_locals(frame: FrameType) -> dict[str, Any]:
    # With nothing left to write, this only marks the copy as written back.
    mark_as_written = functools.partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), 0)
    scope = frame.f_locals
    if sys.getrefcount(scope) > _OUR_REFERENCES:  # it is someone else's too, who already keeps its values alive
        return scope.copy()
    # All in one C call, so that the script's thread cannot run in between.
    values, *_ = map(operator.methodcaller("__call__"), (scope.copy, scope.clear, mark_as_written))
    return values
