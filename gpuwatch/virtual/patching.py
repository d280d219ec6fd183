"""Puts stand-ins in the place of torch's functions."""

import functools
from collections.abc import Callable
from typing import Any

from .frames import hidden


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def replace(owner: object, **functions: Callable[..., Any]) -> None:
    """Each name gets a function object of its own, because importing Dynamo fails on one that has two names."""
    for name, function in functions.items():
        stand_in = hidden(function)
        stand_in.__name__ = name
        setattr(owner, name, stand_in)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Sends calls of `owner.name` to `wrapper`, with the original as the first argument."""
    original = getattr(owner, name)
    setattr(owner, name, hidden(functools.update_wrapper(functools.partial(wrapper, original), original)))
