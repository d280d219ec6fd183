"""Times Python's garbage collector, which holds the GIL, so that no stack sample can see it."""

import functools
import gc
import time
from collections import deque

from gpuwatch.capture.core.clock import EPOCH_OFFSET
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.threads import drain
from gpuwatch.recording import sources

_SHORTEST_PAUSE, _MOST_PER_FLUSH = 0.001, 40


def watch_collections(recorder: Recorder) -> None:
    starts: deque[float] = deque(maxlen=100_000)
    stops: deque[float] = deque(maxlen=100_000)

    def stamping(times: deque[float]) -> property:
        return property(functools.partial(next, map(times.append, iter(time.perf_counter, None))))

    # gc calls callback("start", info), which here is getattr(clock, "start", info). No Python code runs:
    # a signal handler could run inside it, and gc would swallow the KeyboardInterrupt.
    clock = type("Clock", (), {"start": stamping(starts), "stop": stamping(stops)})()
    callback = functools.partial(getattr, clock)

    def collect() -> None:
        pauses = []
        for stop in drain(stops):
            start = stop
            while starts and starts[0] <= stop:
                start = starts.popleft()
            if stop - start >= _SHORTEST_PAUSE:
                pauses.append((start + EPOCH_OFFSET, stop - start))
        recorder.rows["collections"].extend(sorted(sorted(pauses, key=lambda pause: pause[1])[-_MOST_PER_FLUSH:]))

    def remove() -> None:
        gc.callbacks[:] = [each for each in gc.callbacks if each is not callback]

    gc.callbacks.append(callback)
    recorder.on_close(remove)
    recorder.before_flush(sources.GARBAGE_COLLECTIONS, collect)
