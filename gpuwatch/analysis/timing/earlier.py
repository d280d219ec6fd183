"""The totals and the longest stalls of a long run's earlier part, which is summarized but not analyzed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuwatch.analysis import causes, words
from gpuwatch.analysis.diagnosis import Location
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import calling_frame, classify
from gpuwatch.recording.contents import Table, select

_JOINED_SECONDS = 2.0  # a stall that spans two five-minute summaries has a row in each
_MUCH_IDLER = 0.1
_MOST_STALLS = 20


class Stall(NamedTuple):
    start: float
    end: float
    cause: str
    location: Location | None


class EarlierTime:
    def __init__(self, job: Job, gpus: list[Gpu]) -> None:
        self._job, self._working = job, [gpu for gpu in gpus if gpu.processes]
        self.use = {gpu: _use(gpu, job.since) for gpu in gpus if job.since}
        self.stalls = {gpu: _stalls(gpu, job.since) for gpu in gpus if job.since}
        tables = [use for gpu, use in self.use.items() if gpu.processes and len(use["end"])]
        seconds = sum(float((use["end"] - use["start"]).sum()) for use in tables)
        busy = sum(float(np.nansum((use["end"] - use["start"]) * use["mean"])) for use in tables)
        self._mean_use = busy / seconds / 100 if seconds else None

    def notes(self, steps: int) -> list[str]:
        job = self._job
        if not job.since:
            return []
        judged = words.duration(job.seconds - job.since)
        notes = [
            f"The verdict is about the last {judged} of {words.duration(job.seconds)}. "
            "For the time before that, the report has only the totals and the longest stalls."
        ]
        if (mean := self._mean_use) is not None:
            made = f" The run made {words.count(steps, 'step')} in all." if job.processes else ""
            notes.append(f"In that earlier time, GPU utilization was {words.percent(mean)} on average.{made}")
        stalls = (stall for stalls in self.stalls.values() for stall in stalls[:1])
        if stall := max(stalls, key=lambda each: each.end - each.start, default=None):
            seconds, when = words.duration(stall.end - stall.start), words.duration(stall.start)
            notes.append(f"Its longest stall lasted {seconds}{words.at(stall.location)}, {when} into the run.")
        return notes

    def much_idler(self) -> Iterator[str]:
        """A run that lost much time is not healthy just because its end is. With --last, only the end counts."""
        job, gpus = self._job, self._working
        if not job.since or not job.too_large:
            return
        readings = [gpu.busy_between(np.array([job.since, job.seconds])) for gpu in gpus]
        covered, busy = (sum(float(each[n][0]) for each in readings) for n in range(2))
        before = self._mean_use
        if before is not None and covered and busy / covered - before > _MUCH_IDLER:
            process = gpus[0].processes[0]
            idle = _earlier(process, "past_idle", job.since)
            stack = int(np.bincount(idle["stack"] + 1, idle["seconds"], 1).argmax()) - 1
            place = words.at(_blame(process, stack)[1], ", and they waited mostly at ")
            yield f"Before the part that was judged, GPUs were busy only {words.percent(before)} of the time{place}."


def _use(gpu: Gpu, since: float) -> Table:
    """NVML's readings, sorted by time."""
    parts = [
        select(table := _earlier(reader, "past_use", since), table["nvml_index"] == index)
        for reader, index in gpu.read_by
    ]
    if not parts:
        return {"end": np.zeros(0)}
    use = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return select(use, np.argsort(use["end"]))


def _stalls(gpu: Gpu, since: float) -> list[Stall]:
    """The longest stalls, longest first. The wait before the first step does not count as a stall."""
    if not gpu.processes:
        return []
    process, joined = gpu.processes[0], list[list[float]]()
    table = _earlier(process, "past_stalls", since)
    first_sample = process.tables["past_idle"]["start"][:1] - process.origin
    for start, end, stack in zip(table["start"], table["end"], table["stack"], strict=True):
        if joined and start - joined[-1][1] < _JOINED_SECONDS and stack == joined[-1][2]:
            joined[-1][1] = end
        elif start - first_sample[0] > _JOINED_SECONDS:
            joined.append([start, end, stack])
    longest = sorted(joined, key=lambda each: each[0] - each[1])[:_MOST_STALLS]
    return [Stall(float(start), float(end), *_blame(process, int(stack))) for start, end, stack in longest]


def _earlier(process: Process, name: str, since: float) -> Table:
    table = process.tables[name]
    table = table | {column: table[column] - process.origin for column in ("start", "end")}
    return select(table, table["start"] < since)


def _blame(process: Process, stack: int) -> tuple[str, Location | None]:
    frames = process.stacks.frames(stack)
    cause = causes.CAUSE_OF[classify(frames)[0]] if frames else causes.UNEXPLAINED
    return cause, process.code.location_of(calling_frame(frames))
