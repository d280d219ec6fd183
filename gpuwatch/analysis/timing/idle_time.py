"""Combines samples of the CUDA queue with NVML, to tell for each sample how many seconds a GPU was idle.

Neither is enough alone. The queue is exact when a sample comes on time, but it misses the time in which the sample
waited for the GIL, and any work on a stream that gpuwatch does not know. NVML sees all work, but overstates tiny
operations. So the queue gives a lower and an upper limit, and NVML chooses the value between them.
"""

import numpy as np

from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.timing.activities import GIL_HELD, LAUNCHING, Activity
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.sources import QUEUE

_BLOCK_SECONDS = 20.0
_MOST_OVERSTATED = 0.25  # by NVML; with a wider gap, work ran on a stream that was not sampled
_NEVER_FILLS = 0.02


def idle_seconds(samples: Samples, gpu: Gpu) -> np.ndarray | None:
    """None if this GPU's queue was not sampled, or if it was always empty and NVML cannot be used instead."""
    index = gpu.seen_by[samples.process]
    asked, empty, seconds = samples.queue_checked(index), samples.queue_empty(index), samples.seconds
    if QUEUE in samples.process.failures or not asked.any() or asked[samples.in_loop].sum() < samples.in_loop.sum() / 2:
        return None
    idle = seconds * empty
    if gpu.others_work:  # NVML also counts the work of the other processes
        return idle if (asked & ~empty)[samples.in_loop].mean() >= _NEVER_FILLS else None

    blocks = (samples.time // _BLOCK_SECONDS).astype(np.int64).clip(0) * len(Phase) + samples.phase

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(blocks, values)

    def fraction(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return np.clip(part / np.maximum(whole, 1e-9), 0, 1)

    covered, busy = map(total, gpu.busy_between(samples.edges))
    length, by_queue = total(seconds), total(idle)
    by_nvml = np.where(covered > length / 2, length * (1 - fraction(busy, covered)), by_queue)
    unseen = np.where(samples.late > GIL_HELD, np.minimum(samples.late, seconds), 0)
    # Beside a thread that holds the GIL, a sample gets its turn just after a launch, when the queue is at its fullest.
    unseen = np.where(samples.threads.holds_gil, seconds, unseen)
    # While the host launches, a sample gets the GIL just before a launch, when the queue is at its emptiest.
    launching = np.where(np.isin(samples.activity, LAUNCHING), seconds, unseen)
    lowest, highest = by_queue - total(launching * empty), by_queue + total(unseen * ~empty)
    beyond = by_queue - total(unseen * empty) - by_nvml
    blind = (by_queue > (1 - _NEVER_FILLS) * length) | (beyond > _MOST_OVERSTATED * length)
    target = np.clip(by_nvml, np.where(blind, 0, lowest), highest)

    idle = idle + unseen * ~empty * fraction(target - by_queue, highest - by_queue)[blocks]
    # If NVML saw less idle time, remove the excess first from samples where the host probably waited for the GPU.
    waits_for_gpu = (samples.activity == Activity.READING_VALUES) | samples.after_long_call
    for doubtful in (unseen * waits_for_gpu, unseen, launching, seconds * waits_for_gpu, seconds):
        doubtful = np.minimum(doubtful, idle)
        idle = idle - doubtful * fraction(total(idle) - target, total(doubtful))[blocks]
    return idle.astype(np.float32)
