"""What several rules say alike."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board, titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.program import Call, Program
from gpuwatch.recording.facts import CPU, Frame, Wrapper


def ids(boards: Iterable[Board]) -> list[str]:
    return list(dict.fromkeys(board.id for board in boards))


def device_name(index: int) -> str:
    return "the CPU" if index == CPU else f"cuda:{index}"


def quote_line(program: Program, frame: Frame) -> str:
    """As in "train.py:12: `log(loss)`"."""
    return f"{program.location_of(frame)}: {words.code(program.line_of(frame))}"


def count_of(calls: Iterable[Call]) -> int:
    return sum(call.count for call in calls)


def work_of(calls: Iterable[Call]) -> float:
    return sum(call.work for call in calls)


def heaviest(calls: Iterable[Call]) -> Call | None:
    """A call under the calling line that sets off the most work."""
    by_stack: dict[int, list[Call]] = {}
    for call in calls:
        by_stack.setdefault(call.site.stack, []).append(call)
    group = max(by_stack.values(), key=work_of, default=[])
    return max(group, key=lambda call: call.site.outermost, default=None)


def data_parallels(program: Program) -> list[Wrapper]:
    return [wrapper for wrapper in program.wrappers.values() if wrapper.kind == "DataParallel" and wrapper.device_ids]


def boards_at(evidence: Evidence, program: Program, indices: Iterable[int]) -> list[Board]:
    visible = evidence.hardware.visible(program)
    return [visible[index] for index in indices if index in visible]


def free_boards(evidence: Evidence, program: Program) -> list[Board]:
    return [board for board in evidence.hardware.visible(program).values() if board.free]


def without_work(boards: Iterable[Board]) -> list[Board]:
    return [board for board in boards if not board.workers]


def boards_used(evidence: Evidence, programs: Iterable[Program]) -> list[Board]:
    return [board for program in programs for board in evidence.hardware.used(program)]


def observed_calls(evidence: Evidence, program: Program | None = None) -> int:
    return sum(count_of(each.calls) for each in ([program] if program else evidence.job.programs))


def what_was_seen(evidence: Evidence, boards: list[Board], program: Program | None = None) -> list[str]:
    """Joins NVML's account of idle GPUs with the hooks'."""
    if not boards:
        return []
    it, said = "it" if len(boards) == 1 else "them", []
    read = [board for board in boards if len(board.utilization[0])]
    if len(read) == len(boards):
        shares = np.concatenate([board.utilization[1] for board in boards])
        peaks = [board.memory_peak for board in boards if board.memory_peak is not None]
        verb = words.agreeing(len(set(peaks)), "held", "held up to")
        held = f"{verb} {words.size(max(peaks))} and " if peaks else ""
        busy = "0% for the whole run" if not shares.any() else f"{words.percent(float(shares.mean()))} on average"
        said.append(f"{titles(boards)} {held}read {busy}")
    here, total = sum(board.module_calls for board in boards), observed_calls(evidence, program)
    if total:
        how_many = f"only {here:,}" if here else "none"
        calls = f"{how_many} of the {words.count(total, 'module call')} observed"
        said.append(f"{calls} ran on {it if said else titles(boards)}")
    return [words.sentence(", and ".join(said)) + "."] if said else []


def crashed_with(evidence: Evidence, *texts: str) -> bool:
    crashed = evidence.job.crashed
    return bool(crashed and crashed.raised and any(text in crashed.raised.message for text in texts))


def ranks_named(programs: list[Program]) -> str:
    return words.numbered("rank", (program.rank or 0 for program in programs))
