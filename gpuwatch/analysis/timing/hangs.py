"""Decides whether a job has hung: every remaining process is stuck on one line, and no work is being done."""

from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.gpus.inventory import GpuInventory
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.last_position import LastPosition, last_activity, last_alive, last_position
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE

# How long a job must make no progress. The more ranks wait for each other, the sooner a hang is certain.
_ALL_WAIT_SECONDS, _SOME_WAIT_SECONDS, _NONE_WAITS_SECONDS = 5.0, 8.0, 10.0
_DRAINING_SECONDS = 30.0
_STUCK, _BUSY = 0.8, 0.1
_SHOW_PROGRESS = (sources.CAPTURE, sources.STACKS, sources.STEPS, sources.MODULES, sources.CPU_USE, sources.QUEUE)


@dataclass(frozen=True)
class Hang:
    since: float
    seconds: float
    positions: dict[Process, LastPosition]  # of the processes that had not ended
    waiting: list[Process]  # for other ranks


def find_hang(job: Job, inventory: GpuInventory, samples: dict[Process, Samples]) -> Hang | None:
    if not samples or job.outcome == "finished" or any(s in p.failures for p in samples for s in _SHOW_PROGRESS):
        return None
    since = max(map(last_activity, samples.values()))
    present = [process for process, each in samples.items() if last_alive(each) > since + _ALL_WAIT_SECONDS / 2]
    positions = {process: last_position(samples[process], since) for process in present}
    waiting = [process for process, each in positions.items() if process.world > 1 and each.may_wait_for_peers]
    if not present or not all(_is_still_there(job, samples[process], each) for process, each in positions.items()):
        return None
    for process in set(present) - set(waiting):
        # If some rank waits in a collective, a busy GPU may just be running that collective.
        if positions[process].is_working or (not waiting and _may_work_unseen(inventory, process, positions, since)):
            return None
    quiet = max(last_alive(samples[process]) for process in present) - since
    steps = [each.phases.steps for each in samples.values() if each.phases.steps]
    longest_step = max((each.longest_gap for each in steps), default=0.0)
    if quiet < max(_seconds_to_be_sure(job, positions, waiting), 2 * longest_step):
        return None
    return Hang(since, quiet, positions, waiting)


def _seconds_to_be_sure(job: Job, positions: dict[Process, LastPosition], waiting: list[Process]) -> float:
    if len(waiting) < len(positions):
        return _SOME_WAIT_SECONDS if waiting else _NONE_WAITS_SECONDS
    # Ranks that all wait at one line, after the same collectives, may only be waiting for their GPUs to catch up.
    places = {
        (p.stacks.user_frame(each.stack), *(e.total for e in p.events.of(COLLECTIVE))) for p, each in positions.items()
    }
    alike = len(places) == 1 and len(positions) == job.world and all(each.gpu_has_work for each in positions.values())
    return _DRAINING_SECONDS if alike else _ALL_WAIT_SECONDS


def _is_still_there(job: Job, samples: Samples, position: LastPosition) -> bool:
    """A process that has moved on was only slow. But one that was told to stop may be in a signal handler."""
    process, line = samples.process, samples.process.stacks.user_frame(position.stack)
    if position.share < _STUCK or position.stack < 0 or (line is None and process.info.notebook):
        return False
    if job.outcome == "stopped" or line is None:
        return True
    if process.raised:
        return any(frame.place == line.place for frame in process.stacks.user_frames(process.raised.stack))
    last = process.stacks.user_frame(last_position(samples, last_alive(samples) - 1).stack)
    return last is not None and last.place == line.place


def _may_work_unseen(
    inventory: GpuInventory, process: Process, positions: dict[Process, LastPosition], since: float
) -> bool:
    """True if its GPU is busy, or if nothing is known about its child processes, as in a recording of format 1."""
    if positions[process].gpu_has_work or not (process.tables["background"]["time"] > since).any():
        return True
    later_half = np.array([(since + process.end) / 2, process.end])
    readings = (gpu.busy_between(later_half) for gpu in inventory.used(process) if not gpu.others_work)
    return any(busy[0] > _BUSY * covered[0] for covered, busy in readings)
