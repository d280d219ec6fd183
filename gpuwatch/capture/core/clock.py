"""Wall time that never jumps, so that a correction of the system's clock does not look like a stall."""

import time

EPOCH_OFFSET = time.time() - time.perf_counter()


def now() -> float:
    return time.perf_counter() + EPOCH_OFFSET
