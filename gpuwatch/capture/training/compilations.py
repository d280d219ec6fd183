"""Notices torch.compile, and records each compilation with Dynamo's reason for it."""

import functools
from collections.abc import Callable
from typing import Any

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.imports import after_import
from gpuwatch.masking.text import mask_text
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Compile


class Compilations:
    def __init__(self, recorder: Recorder, on_use: Callable[[], object], on_end: Callable[[], object]) -> None:
        self._recorder, self._on_use, self._on_end = recorder, on_use, on_end
        self._start = now()
        self._failures: dict[int, int] = {}
        recorder.on_close(after_import(internals.DYNAMO, recorder.guard(sources.COMPILATIONS, self._attach)))

    def _attach(self, dynamo: object) -> None:
        watch = functools.partial(watch_calls, self._recorder, sources.COMPILATIONS)
        try:
            internals.require_compiled_module()
            # The class is patched, because torch._dynamo.reset() drops registered callbacks.
            watch(*internals.COMPILE_STARTS.slot, before=self._started)
            watch(*internals.COMPILE_ENDS.slot, before=self._ended)
            # A compiled module warns of a global hook before it compiles, and torch.export traces with no callback.
            exports = [internals.EXPORT_STARTS] if internals.EXPORT_STARTS.exists else []
            for place in (internals.COMPILED_MODULE_BUILT, internals.TRACING_STARTS, *exports):
                watch(*place.slot, before=lambda *_: self._on_use())
            self._new_reason()
            if internals.FRAMES_COMPILED.value:
                self._on_use()
        except Exception:
            self._on_use()  # a compilation could now begin unnoticed, and a global hook would break it
            raise

    def _started(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._on_use()
        self._start = now()

    def _ended(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._on_end()
        reason, cuda_graph = mask_text(self._new_reason())[:300], internals.records_cuda_graph(args)
        end, stack = now(), self._recorder.stacks.here()
        self._recorder.add(Compile(start=self._start, end=end, stack=stack, reason=reason, cuda_graph=cuda_graph))

    def _new_reason(self) -> str:
        reason = ""
        for code, failures in list(internals.GUARD_FAILURES.value.items()):
            seen, self._failures[id(code)] = self._failures.get(id(code), 0), len(failures)
            if len(failures) > seen:
                reason = str(failures[seen]).strip().split("\n")[0].split("  #")[0].strip()
        return reason
