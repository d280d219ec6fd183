"""Decides whether a job has hung: every process that is left stands on one line, and nothing works for it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.hardware import Hardware
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.samples import Samples
from gpuwatch.analysis.standing import Standing, last_activity, last_alive, standing
from gpuwatch.recording import sources

# How long a job must have been quiet. The more ranks wait for each other, the sooner it is certain.
_ALL_WAIT_SECONDS, _SOME_WAIT_SECONDS, _NONE_WAITS_SECONDS = 5.0, 8.0, 10.0
_DRAINING_SECONDS = 30.0
_STUCK, _BUSY = 0.8, 0.1
_SHOW_PROGRESS = (sources.CAPTURE, sources.STACKS, sources.STEPS, sources.MODULES, sources.CPU_USE, sources.QUEUE)


@dataclass(frozen=True)
class Hang:
    since: float
    seconds: float
    standings: dict[Program, Standing]  # of the processes that had not ended
    waiting: list[Program]  # for other ranks


def find_hang(job: Job, hardware: Hardware, samples: dict[Program, Samples]) -> Hang | None:
    if not samples or job.outcome == "finished" or any(s in p.failures for p in samples for s in _SHOW_PROGRESS):
        return None
    since = max(map(last_activity, samples.values()))
    present = [program for program, each in samples.items() if last_alive(each) > since + _ALL_WAIT_SECONDS / 2]
    standings = {program: standing(samples[program], since) for program in present}
    waiting = [program for program, each in standings.items() if program.world > 1 and each.may_wait_for_peers]
    if not present or not all(_is_still_there(job, samples[program], each) for program, each in standings.items()):
        return None
    for program in set(present) - set(waiting):
        # Beside a rank that waits, the work on a GPU may be the collective itself.
        if standings[program].is_working or (not waiting and _may_work_unseen(hardware, program, standings, since)):
            return None
    quiet = max(last_alive(samples[program]) for program in present) - since
    steps = [each.phases.steps for each in samples.values() if each.phases.steps]
    longest_step = max((each.longest_gap for each in steps), default=0.0)
    if quiet < max(_patience(job, standings, waiting), 2 * longest_step):
        return None
    return Hang(since, quiet, standings, waiting)


def _patience(job: Job, standings: dict[Program, Standing], waiting: list[Program]) -> float:
    if len(waiting) < len(standings):
        return _SOME_WAIT_SECONDS if waiting else _NONE_WAITS_SECONDS
    # Ranks that all wait at one line, after the same collectives, may only be waiting for their GPUs to catch up.
    places = {(p.user_frame(each.stack), *(e.total for e in p.events_of("meeting"))) for p, each in standings.items()}
    alike = len(places) == 1 and len(standings) == job.world and all(each.gpu_has_work for each in standings.values())
    return _DRAINING_SECONDS if alike else _ALL_WAIT_SECONDS


def _is_still_there(job: Job, samples: Samples, stood: Standing) -> bool:
    """A process that has moved on was only slow. Once it is told to stop, it may move to a handler."""
    program, line = samples.program, samples.program.user_frame(stood.stack)
    if stood.share < _STUCK or stood.stack < 0 or (line is None and program.process.notebook):
        return False
    if job.outcome == "stopped" or line is None:
        return True
    if program.raised:
        return any(frame.place == line.place for frame in program.user_frames(program.raised.stack))
    last = program.user_frame(standing(samples, last_alive(samples) - 1).stack)
    return last is not None and last.place == line.place


def _may_work_unseen(hardware: Hardware, program: Program, standings: dict[Program, Standing], since: float) -> bool:
    """Its GPU computes; or nothing is known of its children, as in a recording of format 1."""
    if standings[program].gpu_has_work or not (program.log.tables["background"]["time"] > since).any():
        return True
    later_half = np.array([(since + program.end) / 2, program.end])
    readings = (board.busy_between(later_half) for board in hardware.used(program) if not board.others_work)
    return any(busy[0] > _BUSY * covered[0] for covered, busy in readings)
