"""Notices torch.compile, and records each compilation with Dynamo's reason for it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from gpuwatch.capture.patches import watch_calls
from gpuwatch.capture.process import now
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.redaction import redact
from gpuwatch.capture.stacks import Stacks
from gpuwatch.imports import after_import
from gpuwatch.recording.facts import Compile

PROBE = "compilations"


class Compilations:
    def __init__(
        self, recorder: Recorder, stacks: Stacks, in_play: Callable[[], object], on_end: Callable[[], object]
    ) -> None:
        self._recorder, self._stacks, self._in_play, self._on_end = recorder, stacks, in_play, on_end
        self._start = now()
        self._failures: dict[int, int] = {}
        recorder.on_close(after_import("torch._dynamo", recorder.guard(PROBE, self._attach)))

    def _attach(self) -> None:
        dynamo: Any = sys.modules["torch._dynamo"]
        # On the class, since torch._dynamo.reset() drops registered callbacks.
        handler = type(dynamo.callback_handler)
        watch_calls(self._recorder, PROBE, handler, "run_start_callbacks", before=self._started)
        watch_calls(self._recorder, PROBE, handler, "run_end_callbacks", before=self._ended)
        # A compiled module warns of a global hook before it compiles, and torch.export traces with no callback.
        for owner, name in (
            (dynamo.OptimizedModule, "_initialize"),
            (dynamo.convert_frame, "get_traced_fn"),
            (dynamo.symbolic_convert.InstructionTranslator, "__init__"),
        ):
            if hasattr(owner, name):
                watch_calls(self._recorder, PROBE, owner, name, before=lambda *_: self._in_play())
        self._new_reason()
        if dynamo.convert_frame.FRAME_COUNTER:
            self._in_play()

    def _started(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._in_play()
        self._start = now()

    def _ended(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._on_end()
        reason = redact(self._new_reason())[:300]
        self._recorder.add(Compile(start=self._start, end=now(), stack=self._stacks.here(), reason=reason))

    def _new_reason(self) -> str:
        reason = ""
        for code, failures in list(sys.modules["torch._dynamo"].utils.guard_failures.items()):
            seen, self._failures[id(code)] = self._failures.get(id(code), 0), len(failures)
            if len(failures) > seen:
                reason = str(failures[seen]).strip().split("\n")[0].split("  #")[0].strip()
        return reason
