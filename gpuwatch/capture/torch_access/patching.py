"""Watches calls of a function by wrapping it. Every patch comes off again when the recorder closes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.tracebacks import drop_own_frame

Before = Callable[[tuple[Any, ...], dict[str, Any]], object]
After = Callable[[tuple[Any, ...], dict[str, Any], Any], object]

# Dynamo reads this as a constant, so code behind it never reaches a graph.
is_tracing = torch.compiler.is_dynamo_compiling
_ABSENT = object()


def never_compile(function: Callable[..., Any]) -> None:
    """For a function that compiled code may call between its graphs. What it calls is still compiled."""
    internals.skip_compiling(function.__code__)


def quietly(recorder: Recorder, probe: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For all that runs on the script's threads: guarded, and unseen by torch.compile."""
    guarded, set_eval_frame = recorder.guard(probe, function), internals.SET_EVAL_FRAME.value

    def without_dynamo(*args: Any) -> Any:
        previous = set_eval_frame(None)
        try:
            return guarded(*args)
        finally:
            set_eval_frame(previous)

    never_compile(without_dynamo)
    return without_dynamo


def as_hook(recorder: Recorder, probe: str, function: Callable[..., Any]) -> Callable[..., None]:
    """For torch's global hooks, which Dynamo may trace into. It returns None, so torch changes nothing."""
    quiet = quietly(recorder, probe, function)

    def hook(*args: Any) -> None:
        if not is_tracing():
            quiet(*args)

    never_compile(hook)
    return hook


def replace(recorder: Recorder, owner: Any, name: str, value: Any) -> Callable[[], None]:
    """Sets an attribute, and returns a function that puts the old one back sooner than the recorder would."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def restore() -> None:
        # If someone has patched over it, it stays, and passes calls through.
        if vars(owner).get(name) is not value:
            return
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    recorder.on_close(restore)
    return restore


def watch_calls(
    recorder: Recorder,
    probe: str,
    owner: Any,
    name: str,
    before: Before | None = None,
    after: After | None = None,
    failed: Before | None = None,
) -> Callable[[], None]:
    """`after` follows a call that returned, and `failed` one that raised."""
    original = getattr(owner, name)
    on_error = failed and quietly(recorder, probe, failed)
    on_entry = before and quietly(recorder, probe, before)
    on_return = after and quietly(recorder, probe, after)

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
            drop_own_frame(error)
            if on_error:
                on_error(args, kwargs)
            raise

    never_compile(watched)
    never_compile(drop_own_frame)
    return replace(recorder, owner, name, watched)
