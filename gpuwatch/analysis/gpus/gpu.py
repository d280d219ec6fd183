"""One GPU of a run: who saw it, who worked on it, and its readings."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.contents import Table
from gpuwatch.recording.facts import CudaContext, GpuProcess, GpuProcessList

_LONGEST_SAMPLE = 2.0  # a reading covers at most this many seconds before it


class OthersWork(NamedTuple):
    share: float  # of the time
    when: Literal["during", "before", "after"]  # this run, as it was measured


@dataclass(eq=False)
class Gpu:
    """A physical GPU, a MIG slice or a virtual GPU."""

    host: str
    uuid: str
    name: str
    memory: int | None
    card_index: int | None = None
    max_clock: int | None = None
    mig: bool = False
    number: int | None = None  # its CUDA index, or nvidia-smi's if the ranks number it differently
    several_hosts: bool = False
    seen_by: dict[Process, int] = field(default_factory=dict)  # with their CUDA index for it
    read_by: list[tuple[Process, int]] = field(default_factory=list)  # with their NVML index for it
    others: list[GpuProcess] = field(default_factory=list)  # programs outside this run that hold it
    others_work: OthersWork | None = None  # only if they were seen to use it

    @property
    def label(self) -> str:
        return f"card:{self.card_index}" if self.number is None else f"cuda:{self.number}"

    @property
    def id(self) -> str:
        return f"{self.host}/{self.label}" if self.several_hosts else self.label

    @property
    def title(self) -> str:
        title = f"nvidia-smi's GPU {self.card_index}" if self.number is None else f"GPU {self.number}"
        return f"{self.host} {title}" if self.several_hosts else title

    @property
    def hidden(self) -> bool:
        return not self.seen_by

    @cached_property
    def processes(self) -> list[Process]:
        """The processes whose modules ran on it. For a process that calls no module, a CUDA context counts."""
        return [
            process
            for process, index in self.seen_by.items()
            if index in process.calls.work_by_device or (not process.calls.work_by_device and self.context_of(process))
        ]

    @property
    def free(self) -> bool:
        return not (self.hidden or self.processes or self.others)

    def context_of(self, process: Process) -> CudaContext | None:
        return next((each for each in process.facts.all(CudaContext) if each.device == self.seen_by.get(process)), None)

    @cached_property
    def module_calls(self) -> int:
        return sum(call.count for p in self.processes for call in p.calls if call.site.device == self.seen_by[p])

    @cached_property
    def readings(self) -> Table:
        return self._rows("readings")

    @cached_property
    def use_by_process(self) -> Table:
        return self._rows("use_by_process")

    @cached_property
    def utilization(self) -> tuple[np.ndarray, np.ndarray]:
        """Times and shares: the driver's own samples, or else the polled counter, which can miss short bursts."""
        for table in (self._rows("utilization"), self.readings):
            if table and (known := np.isfinite(table["percent"])).any():
                return table["time"][known], table["percent"][known].astype(np.float64) / 100
        return np.zeros(0), np.zeros(0)

    @cached_property
    def process_lists(self) -> list[tuple[float, list[GpuProcess]]]:
        """The compute processes on it, from each time at which they changed."""
        changes = (
            (p, each) for p, index in self.read_by for each in p.facts.all(GpuProcessList) if each.nvml_index == index
        )
        return sorted(((p.at(each.time), each.processes) for p, each in changes), key=lambda pair: pair[0])

    def busy_between(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each interval between the edges: the seconds that NVML covers, and how many of them were busy."""
        times, shares = self.utilization
        if len(times) < 2:
            return np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
        lengths = np.diff(times, prepend=times[0])
        lengths[lengths > _LONGEST_SAMPLE] = 0
        covered, busy = (np.diff(np.interp(edges, times, np.cumsum(v))) for v in (lengths, lengths * shares))
        return covered, busy

    def tensor_peak(self, process: Process) -> float:
        table = process.tables["tensors"]
        return float(table["peak"][table["device"] == self.seen_by[process]].max(initial=0)) * 2**20

    @cached_property
    def memory_peak(self) -> int | None:
        if self.readings and np.isfinite(self.readings["memory"]).any():
            return int(np.nanmax(self.readings["memory"]) * 2**20)
        return int(sum(map(self.tensor_peak, self.seen_by))) if any(map(self.context_of, self.seen_by)) else None

    def _rows(self, name: str) -> Table:
        parts = [(p.tables[name], p.tables[name]["nvml_index"] == index) for p, index in self.read_by]
        parts = [(table, rows) for table, rows in parts if rows.any()]
        if not parts:
            return {}
        merged = {column: np.concatenate([table[column][rows] for table, rows in parts]) for column in parts[0][0]}
        order = np.argsort(merged["time"], kind="stable")
        return {column: values[order] for column, values in merged.items()}


def titles(gpus: Iterable[Gpu]) -> str:
    """As in "GPU 1" and "GPUs 1-3"."""
    gpus = list(gpus)
    hosts = {gpu.host for gpu in gpus}
    if len(hosts) > 1:
        return f"{len(gpus)} GPUs on {len(hosts)} hosts"
    if len(gpus) == 1 or any(gpu.number is None for gpu in gpus):
        return words.listing(gpu.title for gpu in gpus)
    numbers = words.numbered("GPU", (gpu.number or 0 for gpu in gpus))
    return f"{gpus[0].host} {numbers}" if gpus and gpus[0].several_hosts else numbers
