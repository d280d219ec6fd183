"""Records when the script itself names a GPU by its index, which shows that the choice was deliberate."""

import re
import sys
from typing import Any

import torch
from torch import nn

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.source_files import is_user_file
from gpuwatch.capture.core.stack_table import callers
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.recording import sources
from gpuwatch.recording.facts import ExplicitDevice

_PASSING_ON = (("torch.cuda", "set_device"), ("torch.nn.modules.module", "to"))


def watch_choices(recorder: Recorder) -> None:
    seen: set[int] = set()

    def called(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = (_index(value) for value in (*args[:2], kwargs.get("device")))
        index = next((each for each in named if each is not None), None)
        if index is not None and index not in seen and _called_by_user():
            seen.add(index)
            recorder.add(ExplicitDevice(device=index, stack=recorder.stacks.here()))

    # Module.to() is seen through its parser, because its warnings would point at a wrapper around it.
    for owner, name in (internals.PARSE_TO.slot, (nn.Module, "cuda"), internals.CUDA_SET_DEVICE.slot):
        watch_calls(recorder, sources.DEVICE_CHOICES, owner, name, before=called)


def _index(value: object) -> int | None:
    if isinstance(value, (str, torch.device)) and (match := re.fullmatch(r"cuda:(\d+)", str(value))):
        return int(match[1])
    return value if type(value) is int else None


def _called_by_user() -> bool:
    """Frameworks and DataParallel always give an index, whatever the user asked for."""
    for frame in callers(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("gpuwatch.capture.") and (module, frame.f_code.co_name) not in _PASSING_ON:
            return is_user_file(frame.f_code.co_filename)
    return False
