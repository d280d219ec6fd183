"""Watches calls of a function by wrapping it. Every patch comes off again when the recorder closes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpuwatch.capture.recorder import Recorder
from gpuwatch.tracebacks import drop_own_frame

Before = Callable[[tuple[Any, ...], dict[str, Any]], object]
After = Callable[[tuple[Any, ...], dict[str, Any], Any], object]

# Dynamo reads this as a constant, so code behind it never reaches a graph.
is_tracing = torch.compiler.is_dynamo_compiling
_frames: Any = torch._C._dynamo.eval_frame
_ABSENT = object()


def never_compile(function: Callable[..., Any]) -> None:
    """For a function that compiled code may call between its graphs. What it calls is still compiled."""
    if hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)


def _without_dynamo(function: Callable[..., Any], *args: Any) -> Any:
    previous = _frames.set_eval_frame(None)
    try:
        return function(*args)
    finally:
        _frames.set_eval_frame(previous)


never_compile(_without_dynamo)
never_compile(drop_own_frame)


def quietly(recorder: Recorder, probe: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For all that runs on the script's threads: guarded, and unseen by torch.compile."""
    return functools.partial(_without_dynamo, recorder.guard(probe, function))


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
    at_end: Callable[[], object] | None = None,
) -> Callable[[], None]:
    """`after` follows a call that returned; `at_end` follows any."""
    original = getattr(owner, name)
    on_end = at_end and quietly(recorder, probe, at_end)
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
            raise
        finally:
            if on_end:
                on_end()

    never_compile(watched)
    return replace(recorder, owner, name, watched)
