"""Watches calls of a function by wrapping it. Every patch comes off again when the recorder closes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.tracebacks import drop_own_frames

Before = Callable[[tuple[Any, ...], dict[str, Any]], object]
After = Callable[[tuple[Any, ...], dict[str, Any], Any], object]

# Dynamo reads this as a constant, so code behind it never reaches a graph.
is_tracing = torch.compiler.is_dynamo_compiling


def never_compile(function: Callable[..., Any]) -> None:
    """Use this on a function that compiled code may call. What that function calls is still compiled."""
    internals.skip_compiling(function.__code__)


def guard_and_skip_dynamo(recorder: Recorder, source: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps code that runs on the script's threads: its errors are caught, and torch.compile does not see it."""
    guarded, set_eval_frame = recorder.guard(source, function), internals.SET_EVAL_FRAME.value

    def without_dynamo(*args: Any) -> Any:
        previous = set_eval_frame(None)
        try:
            return guarded(*args)
        finally:
            set_eval_frame(previous)

    never_compile(without_dynamo)
    return without_dynamo


def as_hook(recorder: Recorder, source: str, function: Callable[..., Any]) -> Callable[..., None]:
    """Makes a global hook that Dynamo may trace into. It returns None, so torch changes nothing."""
    guarded = guard_and_skip_dynamo(recorder, source, function)

    def hook(*args: Any) -> None:
        if not is_tracing():
            guarded(*args)

    never_compile(hook)
    return hook


def watch_calls(
    recorder: Recorder,
    source: str,
    owner: Any,
    name: str,
    before: Before | None = None,
    after: After | None = None,
    failed: Before | None = None,
) -> None:
    """Calls `before` on entry, `after` when the function returns, and `failed` when it raises."""
    original = getattr(owner, name)
    on_error = failed and guard_and_skip_dynamo(recorder, source, failed)
    on_entry = before and guard_and_skip_dynamo(recorder, source, before)
    on_return = after and guard_and_skip_dynamo(recorder, source, after)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return original(*args, **kwargs)
        try:
            if on_entry:
                on_entry(args, kwargs)
            result = original(*args, **kwargs)
            if on_return:
                on_return(args, kwargs, result)
            return result
        except BaseException as error:
            drop_own_frames(error)
            if on_error:
                on_error(args, kwargs)
            raise

    never_compile(watched)
    never_compile(drop_own_frames)
    recorder.patch(owner, name, watched)
