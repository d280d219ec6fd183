"""Which line a process was on when its recording ended, and whether it was making progress."""

import re
from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.timing.activities import GIL_HELD, LAUNCHING, Activity, classify
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import NONE, Compile
from gpuwatch.recording.format import DRIVER_BLOCKS

_LAST_SECONDS = 3.0
_NEARLY_ALL = 0.9
_WORKING_CORES, _WORKING_BYTES_PER_SECOND = 0.3, 50e3
_MAY_WAIT_FOR_PEERS = (Activity.COMMUNICATION, Activity.BACKWARD, Activity.READING_VALUES, Activity.COPYING)
_SLOW_BY_NATURE = re.compile(
    r"(torch\.serialization|safetensors|.*importlib\w*|ssl|socket|shutil|tarfile|zipfile|subprocess)\b"
)


@dataclass(frozen=True)
class LastPosition:
    stack: int
    activity: Activity
    share: float  # of the examined time, spent on this line
    may_wait_for_peers: bool
    blocked_by_gpu: bool  # inside one call, while its GPU has work that does not end
    gpu_has_work: bool
    is_working: bool  # it compiles, loads, saves or computes, or its children do


def last_progress(samples: Samples) -> float:
    process = samples.process
    times = [events.times[-1] for events in process.events] + [process.at(c.end) for c in process.facts.all(Compile)]
    return float(max(times, default=process.at(process.process_group.time) if process.process_group else process.start))


def last_activity(samples: Samples) -> float:
    """A loop that calls no model and no optimizer records no progress, but the samples show that it runs."""
    loop = samples.phases.spans(Phase.STEADY) if samples.phases.steps is None else []
    return max([last_progress(samples), *(end for _, end in loop)])


def last_alive(samples: Samples) -> float:
    process = samples.process
    return process.at(process.raised.time) if process.raised else process.end


def last_position(samples: Samples, since: float | None = None) -> LastPosition:
    process, until = samples.process, last_alive(samples)
    since = max(until - _LAST_SECONDS, min(last_progress(samples), until - 1)) if since is None else since
    rows = (samples.time > since) & (samples.time <= until)
    weights = samples.seconds * (rows if rows.any() else samples.time == samples.time.max(initial=0))

    def mostly(chosen: np.ndarray) -> bool:
        return bool(weights[chosen].sum() > _NEARLY_ALL * weights.sum())

    stacks, lines = samples.by_stack(weights), samples.hot_lines(weights)
    on_the_line = [
        each for each in stacks if lines and (f := process.stacks.user_frame(each)) and f.place == lines[0][0].place
    ]
    stack = max(on_the_line or stacks, key=stacks.__getitem__, default=NONE)
    frames, table = process.stacks.frames(stack), samples.table
    activity = classify(frames)[0]
    computes = _mean_since(process.tables["cpu"], (since + until) / 2, "own", "worker_cores") > _WORKING_CORES
    gpu_has_work = mostly((table["asked"] != table["empty"]) | (table["flags"] & DRIVER_BLOCKS > 0))
    # Any launch blocks once the queue is full. CUDA spins meanwhile, so the CPU time is no sign of progress.
    in_one_call = mostly((samples.stack == stack) & (samples.late < 10 * GIL_HELD))
    blocked = gpu_has_work and in_one_call and (computes or activity in LAUNCHING + _MAY_WAIT_FOR_PEERS)
    in_ddp = bool(frames) and module_of(frames[-1]).startswith(
        ("torch.nn.parallel.distributed", "torch.distributed.fsdp")
    )
    waits = activity in _MAY_WAIT_FOR_PEERS or in_ddp or (bool(frames) and frames[-1].code.endswith(".wait()"))
    slow = activity in (Activity.COMPILING, Activity.SAVING) or any(
        _SLOW_BY_NATURE.match(module_of(frame)) for frame in frames if not frame.user
    )
    share = (lines[0][1] if lines else stacks.get(stack, 0)) / max(float(weights.sum()), 1e-9)
    is_working = slow or computes or _works_in_background(samples, (since + until) / 2)
    return LastPosition(stack, activity, share, waits or blocked, blocked, gpu_has_work, is_working)


def _works_in_background(samples: Samples, since: float) -> bool:
    table = samples.process.tables["background"]
    cores, moved = (_mean_since(table, since, column) for column in ("children_cores", "bytes_per_second"))
    return cores > _WORKING_CORES or moved > _WORKING_BYTES_PER_SECOND


def _mean_since(table: dict[str, np.ndarray], since: float, *columns: str) -> float:
    recent = table["time"] > since
    return float(sum(table[column][recent].mean() for column in columns)) if recent.any() else 0.0
