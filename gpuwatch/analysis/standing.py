"""Where a process stood when its recording ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.activities import Activity, classify
from gpuwatch.analysis.samples import Samples
from gpuwatch.recording.facts import NONE, Compile

_LAST_SECONDS = 3.0
_MAY_WAIT_FOR_PEERS = (Activity.COMMUNICATION, Activity.BACKWARD, Activity.READING_VALUES, Activity.COPYING)
_SLOW_BY_NATURE = re.compile(
    r"serialization|safetensors|importlib|[/\\](ssl|socket|shutil|tarfile|zipfile|subprocess)\.py"
)


@dataclass(frozen=True)
class Standing:
    stack: int
    activity: Activity
    share: float  # of the time looked at that it spent on this line
    waits_for_peers: bool
    may_progress: bool  # it compiles, loads, saves or computes, so it may yet move on


def last_progress(samples: Samples) -> float:
    program = samples.program
    times = [events.times[-1] for events in program.events] + [program.at(c.end) for c in program.log.all(Compile)]
    return float(max(times, default=program.at(program.joined.time) if program.joined else program.start))


def last_alive(samples: Samples) -> float:
    program = samples.program
    return program.at(program.raised.time) if program.raised else program.end


def standing(samples: Samples, since: float | None = None) -> Standing:
    program, until = samples.program, last_alive(samples)
    since = max(until - _LAST_SECONDS, last_progress(samples)) if since is None else since
    rows = (samples.time > since) & (samples.time <= until)
    weights = samples.seconds * rows if rows.any() else samples.seconds * (samples.time == samples.time.max(initial=0))
    stacks = samples.by_stack(weights)
    stack = max(stacks, key=stacks.__getitem__, default=NONE)
    lines = samples.hot_lines(weights)
    frames = program.stack(stack)
    activity = classify(frames)[0]
    in_ddp = bool(frames) and bool(re.search(r"parallel[/\\]distributed|[/\\]fsdp[/\\]", frames[-1].file))
    waits = activity in _MAY_WAIT_FOR_PEERS or in_ddp or (bool(frames) and frames[-1].code.endswith(".wait()"))
    cpu = program.log.tables["cpu"]
    recent = cpu["time"] > (since + until) / 2
    computes = bool(recent.any() and np.mean((cpu["own"] + cpu["worker_cores"])[recent]) > 0.3)
    slow = activity in (Activity.COMPILING, Activity.SAVING) or any(
        _SLOW_BY_NATURE.search(f.file) for f in frames if not f.user
    )
    share = lines[0][1] / float(weights.sum()) if lines else 1.0
    # A rank that waits in NCCL spins, so for it CPU time is no sign of progress.
    return Standing(stack, activity, share, waits, not waits and (slow or computes))
