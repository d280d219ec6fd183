"""gpuwatch's background threads. A fork waits until each of them is asleep.

A forked child gets a copy of every lock, but not the threads that hold them. If one of ours were inside an import, or
inside NVML, at that moment, a DataLoader's worker that needs the same lock would wait for ever.
"""

import _thread
import os
import signal
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_FORK_PATIENCE = 5.0  # NVML can take seconds to start


class BackgroundThread:
    def __init__(self, loop: Callable[[], object]) -> None:
        self.ident = 0
        self.ended = threading.Event()
        self.awake = threading.RLock()
        self.is_stuck = False  # a fork has given up on it, and it has not slept since

        def run() -> None:
            # A signal that the script blocks must wait for it, and not be taken by this thread.
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
            _this.thread = self
            try:
                with self.awake:
                    loop()
            finally:
                _running.discard(self)
                self.ended.set()

        _running.add(self)
        # Not a threading.Thread, or a script that joins all its threads would wait for this one for ever.
        self.ident = _thread.start_new_thread(run, ())


class _PerThread(threading.local):
    thread: BackgroundThread
    paused: tuple[BackgroundThread, ...] = ()  # by a fork in this thread


_running: set[BackgroundThread] = set()
_this = _PerThread()


def own_idents() -> list[int]:
    return [thread.ident for thread in list(_running)]


def sleep(seconds: float, unless: threading.Event) -> bool:
    """Only a background thread may call this. Returns False if the event ended the sleep."""
    thread = _this.thread
    thread.is_stuck = False
    thread.awake.release()
    try:
        return not unless.wait(seconds)
    finally:
        thread.awake.acquire()


def drain(queue: deque[T]) -> list[T]:
    """Takes all items out, while other threads may add more."""
    return [queue.popleft() for _ in range(len(queue))]


def _before_fork() -> None:
    _this.paused = ()
    for thread in list(_running):
        if thread.awake.acquire(timeout=0 if thread.is_stuck else _FORK_PATIENCE):
            _this.paused += (thread,)
        else:
            thread.is_stuck = True


def _after_fork() -> None:
    for thread in _this.paused:
        thread.awake.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_running.clear)
