"""What the summaries say of a long run before the part that was judged: its totals and its stalls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuwatch.analysis import model, words
from gpuwatch.analysis.activities import calling_frame, classify
from gpuwatch.analysis.board import Board
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.ledger import CAUSE_OF
from gpuwatch.analysis.model import Location
from gpuwatch.analysis.program import Program
from gpuwatch.recording.log import Table, select

_JOINED_SECONDS = 2.0  # a stall that goes on into the next five minutes has a row in each
_MUCH_IDLER = 0.1
_MOST_STALLS = 20


class Stall(NamedTuple):
    start: float
    end: float
    cause: str
    location: Location | None


def earlier_use(board: Board, since: float) -> Table:
    """NVML's readings, in the order of time."""
    parts = [
        select(table := _earlier(reader, "past_use", since), table["card"] == card) for reader, card in board.read_by
    ]
    if not parts:
        return {"end": np.zeros(0)}
    use = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return select(use, np.argsort(use["end"]))


def earlier_stalls(board: Board, since: float) -> list[Stall]:
    """The longest, longest first. The wait before the first step is no stall."""
    if not board.workers:
        return []
    program, joined = board.workers[0], list[list[float]]()
    table = _earlier(program, "past_stalls", since)
    first_sample = program.log.tables["past_idle"]["start"][:1] - program.origin
    for start, end, stack in zip(table["start"], table["end"], table["stack"], strict=True):
        if joined and start - joined[-1][1] < _JOINED_SECONDS and stack == joined[-1][2]:
            joined[-1][1] = end
        elif start - first_sample[0] > _JOINED_SECONDS:
            joined.append([start, end, stack])
    longest = sorted(joined, key=lambda each: each[0] - each[1])[:_MOST_STALLS]
    return [Stall(float(start), float(end), *_blame(program, int(stack))) for start, end, stack in longest]


def earlier_notes(evidence: Evidence) -> list[str]:
    job = evidence.job
    if not job.since:
        return []
    said = [
        f"The verdict is about the last {words.duration(job.seconds - job.since)} of {words.duration(job.seconds)}. "
        "Of the time before, the report has the totals and the longest stalls."
    ]
    boards = [board for board in evidence.hardware.boards if board.workers]
    if (mean := _mean_use(boards, job.since)) is not None:
        steps = f" The run made {words.count(evidence.steps(evidence.lead), 'step')} in all." if evidence.lead else ""
        said.append(f"In that earlier time, NVML read {words.percent(mean)} busy on average.{steps}")
    stalls = (stall for board in boards for stall in earlier_stalls(board, job.since)[:1])
    if stall := max(stalls, key=lambda each: each.end - each.start, default=None):
        seconds, when = words.duration(stall.end - stall.start), words.duration(stall.start)
        said.append(f"Its longest stall lasted {seconds}{words.at(stall.location)}, {when} into the run.")
    return said


def idler_earlier(evidence: Evidence) -> Iterator[str]:
    """A healthy end says nothing good of a run that lost much time before it. With --last, the end is the question."""
    job, boards = evidence.job, [board for board in evidence.hardware.boards if board.workers]
    if not job.since or not job.too_large:
        return
    readings = [board.busy_between(np.array([job.since, job.seconds])) for board in boards]
    covered, busy = (sum(float(each[n][0]) for each in readings) for n in range(2))
    before = _mean_use(boards, job.since)
    if before is not None and covered and busy / covered - before > _MUCH_IDLER:
        program = boards[0].workers[0]
        idle = _earlier(program, "past_idle", job.since)
        stack = int(np.bincount(idle["stack"] + 1, idle["seconds"], 1).argmax()) - 1
        place = words.at(_blame(program, stack)[1], ", and they waited mostly at ")
        yield f"Before the part that was judged, its GPUs were busy only {words.percent(before)} of the time{place}."


def _earlier(program: Program, name: str, since: float) -> Table:
    table = program.log.tables[name]
    table = table | {column: table[column] - program.origin for column in ("start", "end")}
    return select(table, table["start"] < since)


def _mean_use(boards: list[Board], since: float) -> float | None:
    tables = [use for board in boards if len((use := earlier_use(board, since))["end"])]
    seconds = sum(float((use["end"] - use["start"]).sum()) for use in tables)
    busy = sum(float(np.nansum((use["end"] - use["start"]) * use["mean"])) for use in tables)
    return busy / seconds / 100 if seconds else None


def _blame(program: Program, stack: int) -> tuple[str, Location | None]:
    frames = program.stack(stack)
    cause = CAUSE_OF[classify(frames)[0]] if frames else model.UNEXPLAINED
    return cause, program.location_of(calling_frame(frames))
