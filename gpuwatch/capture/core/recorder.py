"""Collects the data of all sources, and keeps their errors away from the script."""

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
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.event_counters import EventCounters
from gpuwatch.capture.core.internals import TorchChangedError
from gpuwatch.capture.core.stack_table import StackTable
from gpuwatch.errors import log
from gpuwatch.masking.text import mask_text
from gpuwatch.recording.facts import Ended, Fact, Missing, ProcessInfo, Raised
from gpuwatch.recording.format import TABLES
from gpuwatch.recording.sources import STACKS, STEPS, WRITING
from gpuwatch.recording.writer import Row, Writer

T = TypeVar("T")
FLUSH_SECONDS = 1.0
_EARLY_FLUSHES, _LATER_EVERY = 30, 5
_JOIN_SECONDS = 1.0
_ABSENT = object()
_FLUSH_PATIENCE = 15.0  # a flush may be reading large source files, or writing to a slow file server


class Recorder:
    def __init__(self, run: Path, process: ProcessInfo) -> None:
        self.run, self.process = run, process
        self.rows: dict[str, deque[Row]] = {name: deque() for name in TABLES}
        self.failed: set[str] = set()
        self.closed = self.is_last_flush = self._cannot_write = False
        self._reasons_logged: set[str] = set()
        self._facts: deque[Fact] = deque()
        self._changed: dict[int, Fact] = {}
        self._collectors: list[Callable[[], object]] = []
        self._undo: list[Callable[[], object]] = []
        self._threads: list[tuple[str, threads.BackgroundThread]] = []
        self._stopping = threading.Event()
        self._flushing = threading.Lock()
        self._writer = Writer(run, process)
        self.stacks, self.counters = StackTable(), EventCounters(self.add, self.rows["marks"])
        self.before_flush(STEPS, self.counters.flush)

    @property
    def closing(self) -> bool:
        return self._stopping.is_set()

    def add(self, fact: Fact) -> None:
        self._facts.append(fact)

    def update(self, fact: Fact) -> None:
        """Writes a fact that keeps changing once, at the next flush."""
        self._changed[id(fact)] = fact

    def before_flush(self, source: str, collect: Callable[[], object]) -> None:
        self._collectors.append(self.guard(source, collect))

    def poll(self, source: str, collect: Callable[[], object]) -> None:
        """Calls `collect` before each early flush, later before every fifth, and before the last."""
        flushes = itertools.count()

        def when_due() -> None:
            if (number := next(flushes)) < _EARLY_FLUSHES or number % _LATER_EVERY == 0 or self.closing:
                collect()

        self.before_flush(source, when_due)

    def on_close(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def patch(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute until the recorder closes."""
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            # If other code has patched over our wrapper, the wrapper stays and passes calls through.
            if vars(owner).get(name) is value:
                delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)

        self.on_close(restore)

    def keep_summary(self) -> None:
        """This imports numpy, so call it from the main program: a background thread must import nothing."""
        from gpuwatch.recording.summary import save

        self._writer.save_summary = save

    def guard(self, source: str, function: Callable[..., T]) -> Callable[..., T | None]:
        """Wraps a function. Its first error prints a warning and switches off all functions of that source."""

        def guarded(*args: Any) -> T | None:
            if self.closed or source in self.failed:
                return None
            try:
                return function(*args)
            except Exception as error:
                if _raised_by_signal_handler(error):
                    raise
                kind = "" if isinstance(error, TorchChangedError) else f"{type(error).__name__}: "
                self.fail(source, f"{kind}{error}")
                return None

        return guarded

    def fail(self, source: str, why: str) -> None:
        if source not in self.failed:
            self.failed.add(source)
            why = mask_text(why)[:300]
            seconds = now() - self.process.started
            self.add(Missing(what=source, why=f"it failed {seconds:.0f} s into the run: {why}", failed=True))
            if why not in self._reasons_logged:
                self._reasons_logged.add(why)
                log(f"{source} will be incomplete ({why}). The training is not affected.")

    def spawn(self, source: str, loop: Callable[[], object]) -> None:
        self._threads.append((source, threads.BackgroundThread(self.guard(source, loop))))

    def sleep(self, seconds: float) -> bool:
        """Sleeps on a source's own thread. Returns False when the thread should end."""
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
            # Rows refer to facts, so rows are taken first. Then no batch refers to a later one.
            rows = {name: threads.drain(table) for name, table in self.rows.items()}
            changed = [self._changed.pop(key) for key in list(self._changed)]
            self.guard(WRITING, self._write)(threads.drain(self._facts) + changed, rows)
        finally:
            self._flushing.release()

    def close(self, ended: Ended | None = None) -> None:
        if self.closing or self.closed:
            return
        ended = ended or Ended(time=now())
        self._stopping.set()
        for source, thread in self._threads:
            # A query of a GPU's queue blocks only while the script itself is stuck in the driver.
            if not thread.ended.wait(_FLUSH_PATIENCE if source == WRITING else _JOIN_SECONDS) and source != STACKS:
                self.fail(source, "a call did not return")
        self.add(ended)
        self.flush(is_last=True)
        if self.guard(WRITING, self._writer.restore)():
            log(f"{self.run} was deleted during the run; the recording has been put back.")
        self.abandon()

    def abandon(self) -> None:
        """Undoes all patches without writing or locking, which a forked child must not do."""
        self.closed = True
        while self._undo:
            self._undo.pop()()
        self._writer.close()

    def _write(self, facts: list[Fact], rows: dict[str, list[Row]]) -> None:
        definitions, defining_rows = self.stacks.definitions()
        for fact in facts:
            if isinstance(fact, Raised):  # the source files that were just read may name more secrets
                fact.message = mask_text(fact.message)
        self._writer.write(now(), definitions + facts, rows | defining_rows)
        if error := self._writer.error:
            if self.is_last_flush:
                log(f"the end of the recording is lost ({error.strerror}).")
            elif not self._cannot_write:
                log(f"the recording cannot be written for now ({error.strerror}). gpuwatch keeps trying.")
            self._cannot_write = True


def _raised_by_signal_handler(error: Exception) -> bool:
    """A signal handler can run inside our code, but its exception belongs to the script."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [handler.func if isinstance(handler, functools.partial) else handler for handler in handlers]
    codes = {getattr(each, "__code__", None) for f in functions if callable(f) for each in (f, type(f).__call__)}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
