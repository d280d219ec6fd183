"""Queries and sentences that several rules share."""

from collections.abc import Iterable

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.gpus.gpu import Gpu, titles
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.modules import Call
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.facts import CPU, Frame, Wrapper


def ids(gpus: Iterable[Gpu]) -> list[str]:
    return list(dict.fromkeys(gpu.id for gpu in gpus))


def device_name(index: int) -> str:
    return "the CPU" if index == CPU else f"cuda:{index}"


def quote_line(process: Process, frame: Frame) -> str:
    """As in "train.py:12: `log(loss)`"."""
    return f"{process.code.location_of(frame)}: {words.code(process.code.line_of(frame))}"


def count_of(calls: Iterable[Call]) -> int:
    return sum(call.count for call in calls)


def work_of(calls: Iterable[Call]) -> float:
    return sum(call.work for call in calls)


def heaviest(calls: Iterable[Call]) -> Call | None:
    """The outermost call from the line that causes the most work."""
    by_stack: dict[int, list[Call]] = {}
    for call in calls:
        by_stack.setdefault(call.site.stack, []).append(call)
    group = max(by_stack.values(), key=work_of, default=[])
    return max(group, key=lambda call: call.site.outermost, default=None)


def data_parallels(process: Process) -> list[Wrapper]:
    return [wrapper for wrapper in process.wrappers.values() if wrapper.kind == "DataParallel" and wrapper.device_ids]


def gpus_at(run: MeasuredRun, process: Process, indices: Iterable[int]) -> list[Gpu]:
    visible = run.inventory.visible(process)
    return [visible[index] for index in indices if index in visible]


def free_gpus(run: MeasuredRun, process: Process) -> list[Gpu]:
    return [gpu for gpu in run.inventory.visible(process).values() if gpu.free]


def without_work(gpus: Iterable[Gpu]) -> list[Gpu]:
    return [gpu for gpu in gpus if not gpu.processes]


def gpus_used(run: MeasuredRun, processes: Iterable[Process]) -> list[Gpu]:
    return [gpu for process in processes for gpu in run.inventory.used(process)]


def observed_calls(run: MeasuredRun, process: Process | None = None) -> int:
    return sum(count_of(each.calls) for each in ([process] if process else run.job.processes))


def what_was_seen(run: MeasuredRun, gpus: list[Gpu], process: Process | None = None) -> list[str]:
    """Describes idle GPUs by NVML's readings and by the module calls that ran on them."""
    if not gpus:
        return []
    it, parts = "it" if len(gpus) == 1 else "them", []
    read = [gpu for gpu in gpus if len(gpu.utilization[0])]
    if len(read) == len(gpus):
        shares = np.concatenate([gpu.utilization[1] for gpu in gpus])
        peaks = [gpu.memory_peak for gpu in gpus if gpu.memory_peak is not None]
        verb = words.agreeing(len(set(peaks)), "held", "held up to")
        held = f"{verb} {words.size(max(peaks))} and " if peaks else ""
        busy = "0% for the whole run" if not shares.any() else f"{words.percent(float(shares.mean()))} on average"
        parts.append(f"{titles(gpus)} {held}read {busy}")
    here, total = sum(gpu.module_calls for gpu in gpus), observed_calls(run, process)
    if total:
        how_many = f"only {here:,}" if here else "none"
        calls = f"{how_many} of the {words.count(total, 'module call')} observed"
        parts.append(f"{calls} ran on {it if parts else titles(gpus)}")
    return [words.sentence(", and ".join(parts)) + "."] if parts else []


def crashed_with(run: MeasuredRun, *texts: str) -> bool:
    crashed = run.job.crashed
    return bool(crashed and crashed.raised and any(text in crashed.raised.message for text in texts))


def ranks_named(processes: list[Process]) -> str:
    return words.numbered("rank", (process.rank or 0 for process in processes))
