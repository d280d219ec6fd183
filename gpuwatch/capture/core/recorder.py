"""What every probe shares: a place for facts, and the guard that keeps gpuwatch's faults from the script."""

import functools
import itertools
import signal
import threading
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpuwatch.capture.core import threads
from gpuwatch.capture.core.internals import TorchChangedError
from gpuwatch.capture.core.process_info import now
from gpuwatch.errors import log
from gpuwatch.masking.text import mask_text
from gpuwatch.recording.facts import Ended, Fact, Missing, ProcessInfo
from gpuwatch.recording.format import TABLES
from gpuwatch.recording.sources import STACKS, WRITING
from gpuwatch.recording.writer import Row, Writer

T = TypeVar("T")
FLUSH_SECONDS = 1.0
_EARLY_FLUSHES, _LATER_EVERY = 30, 5
_JOIN_SECONDS = 1.0
_FLUSH_PATIENCE = 15.0  # a flush may be reading large source files, or writing to a slow file server


class Recorder:
    def __init__(self, run: Path, process: ProcessInfo) -> None:
        self.run, self.process = run, process
        self.rows: dict[str, deque[Row]] = {name: deque() for name in TABLES}
        self.failed: set[str] = set()
        self.closed = self.is_last_flush = self._cannot_write = False
        self._reasons_said: set[str] = set()
        self._facts: deque[Fact] = deque()
        self._changed: dict[int, Fact] = {}
        self._collectors: list[Callable[[], object]] = []
        self._undo: list[Callable[[], object]] = []
        self._threads: list[tuple[str, threads.BackgroundThread]] = []
        self._stopping = threading.Event()
        self._flushing = threading.Lock()
        self._writer = Writer(run, process)
        # Called last in a flush, for the facts that the rest refers to.
        self.definitions: Callable[[], tuple[list[Fact], dict[str, list[Row]]]] = lambda: ([], {})

    @property
    def closing(self) -> bool:
        return self._stopping.is_set()

    def add(self, fact: Fact) -> None:
        self._facts.append(fact)

    def update(self, fact: Fact) -> None:
        """Writes a fact that keeps changing once, at the next flush."""
        self._changed[id(fact)] = fact

    def before_flush(self, probe: str, collect: Callable[[], object]) -> None:
        self._collectors.append(self.guard(probe, collect))

    def poll(self, probe: str, collect: Callable[[], object]) -> None:
        """Before every flush at first, then before every few, and before the last."""
        flushes = itertools.count()

        def when_due() -> None:
            if (number := next(flushes)) < _EARLY_FLUSHES or number % _LATER_EVERY == 0 or self.closing:
                collect()

        self.before_flush(probe, when_due)

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def guard(self, probe: str, function: Callable[..., T]) -> Callable[..., T | None]:
        """The function's first error costs one warning and switches its probe off."""

        def guarded(*args: Any) -> T | None:
            if self.closed or probe in self.failed:
                return None
            try:
                return function(*args)
            except Exception as error:
                if _raised_by_signal_handler(error):
                    raise
                self.fail(probe, describe_error(error))
                return None

        return guarded

    def fail(self, probe: str, why: str) -> None:
        if probe not in self.failed:
            self.failed.add(probe)
            why = mask_text(why)[:300]
            self.add(
                Missing(
                    what=probe, why=f"it failed {now() - self.process.started:.0f} s into the run: {why}", failed=True
                )
            )
            if why not in self._reasons_said:
                self._reasons_said.add(why)
                log(f"{probe} will be incomplete ({why}). The training is not affected.")

    def spawn(self, probe: str, loop: Callable[[], object]) -> None:
        self._threads.append((probe, threads.BackgroundThread(self.guard(probe, loop))))

    def sleep(self, seconds: float) -> bool:
        """For a probe's own thread. Returns False once it should end."""
        return threads.sleep(seconds, unless=self._stopping)

    def start(self) -> None:
        def keep_flushing() -> None:
            while self.sleep(FLUSH_SECONDS):
                self.flush()

        self.spawn(WRITING, keep_flushing)

    def flush(self, is_last: bool = False) -> None:
        if not self._flushing.acquire(timeout=_JOIN_SECONDS):
            return
        try:
            self.is_last_flush = is_last
            for collect in self._collectors:
                collect()
            # Drained in the reverse order of their making, so that no batch refers to a later one.
            rows = {name: drain(table) for name, table in self.rows.items()}
            changed = [self._changed.pop(key) for key in list(self._changed)]
            self.guard(WRITING, self._write)(drain(self._facts) + changed, rows)
        finally:
            self._flushing.release()

    def close(self, ended: Ended | None = None) -> None:
        if self.closing or self.closed:
            return
        ended = ended or Ended(time=now())
        self._stopping.set()
        for probe, thread in self._threads:
            # A query of a GPU's queue blocks only while the script itself is stuck in the driver.
            if not thread.ended.wait(_FLUSH_PATIENCE if probe == WRITING else _JOIN_SECONDS) and probe != STACKS:
                self.fail(probe, "a call did not return")
        self.add(ended)
        self.flush(is_last=True)
        if self.guard(WRITING, self._writer.restore)():
            log(f"{self.run} was deleted during the run; the recording has been put back.")
        self.abandon()

    def abandon(self) -> None:
        """Lets go without writing or locking, which is all that a forked child may do."""
        self.closed = True
        while self._undo:
            self._undo.pop()()
        self._writer.close()

    def _write(self, facts: list[Fact], rows: dict[str, list[Row]]) -> None:
        definitions, defining_rows = self.definitions()
        self._writer.write(now(), definitions + facts, rows | defining_rows)
        if error := self._writer.error:
            if self.is_last_flush:
                log(f"the end of the recording is lost ({error.strerror}).")
            elif not self._cannot_write:
                log(f"the recording cannot be written for now ({error.strerror}). gpuwatch keeps trying.")
            self._cannot_write = True


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, TorchChangedError) else f"{type(error).__name__}: {error}"


def drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


def _raised_by_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the main thread happens to be, and what it raises belongs to the script."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [handler.func if isinstance(handler, functools.partial) else handler for handler in handlers]
    codes = {getattr(each, "__code__", None) for f in functions if callable(f) for each in (f, type(f).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
