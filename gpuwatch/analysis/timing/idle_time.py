"""Joins the samples of the queue with NVML to tell, for each sample, how many seconds a GPU had nothing to do.

Neither source is right alone. The queue is exact when the sample comes on time, but a sample that waited for the GIL
says nothing of the time that it waited, and a stream that the sample does not know hides its work. NVML sees all
work, but overstates tiny operations. So the queue sets bounds, and NVML chooses between them.
"""

import numpy as np

from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.timing.activities import LAUNCHING, Activity
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.timing.samples import GIL_HELD, Samples
from gpuwatch.recording.sources import QUEUE

_BLOCK_SECONDS = 20.0
_MOST_OVERSTATED = 0.25  # by NVML; with a wider gap, work ran where the sample did not look
_NEVER_FILLS = 0.02


def bit(samples: Samples, column: str, index: int) -> np.ndarray:
    return (samples.table[column].astype(np.int64) >> min(index, 62) & 1).astype(bool)


def idle_seconds(samples: Samples, gpu: Gpu) -> np.ndarray | None:
    """None if this GPU's queue was not sampled, or if it says nothing and NVML cannot stand in."""
    index = gpu.seen_by[samples.process]
    asked = bit(samples, "asked", index)
    if QUEUE in samples.process.failures or not asked.any() or asked[samples.steady].sum() < samples.steady.sum() / 2:
        return None
    empty, seconds = bit(samples, "empty", index), samples.seconds
    idle = seconds * empty
    if gpu.others_work:  # NVML counts that work too
        return idle if (asked & ~empty)[samples.steady].mean() >= _NEVER_FILLS else None

    blocks = (samples.time // _BLOCK_SECONDS).astype(np.int64).clip(0) * len(Phase) + samples.phase

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(blocks, values)

    def fraction(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return np.clip(part / np.maximum(whole, 1e-9), 0, 1)

    covered, busy = map(total, gpu.busy_between(samples.edges))
    length, by_queue = total(seconds), total(idle)
    by_nvml = np.where(covered > length / 2, length * (1 - fraction(busy, covered)), by_queue)
    unseen = np.where(samples.late > GIL_HELD, np.minimum(samples.late, seconds), 0)
    # While the host launches, a sample gets the GIL just before a launch, when the queue is at its emptiest.
    launching = np.where(np.isin(samples.activity, LAUNCHING), seconds, unseen)
    lowest, highest = by_queue - total(launching * empty), by_queue + total(unseen * ~empty)
    beyond = by_queue - total(unseen * empty) - by_nvml
    blind = (by_queue > (1 - _NEVER_FILLS) * length) | (beyond > _MOST_OVERSTATED * length)
    target = np.clip(by_nvml, np.where(blind, 0, lowest), highest)

    idle = idle + unseen * ~empty * fraction(target - by_queue, highest - by_queue)[blocks]
    # What NVML saw busy is taken first from where the host most likely just waited for the GPU.
    waits_for_gpu = (samples.activity == Activity.READING_VALUES) | samples.just_after
    for doubtful in (unseen * waits_for_gpu, unseen, launching, seconds * waits_for_gpu, seconds):
        doubtful = np.minimum(doubtful, idle)
        idle = idle - doubtful * fraction(total(idle) - target, total(doubtful))[blocks]
    return idle.astype(np.float32)
