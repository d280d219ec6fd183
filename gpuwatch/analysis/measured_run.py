"""Everything that the rules may look at, computed once."""

from collections import defaultdict

import numpy as np

from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.gpus.inventory import GpuInventory
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.cpu_budget import Cores, find_cores
from gpuwatch.analysis.timing.earlier import EarlierTime
from gpuwatch.analysis.timing.gpu_waits import add_gpu_waits
from gpuwatch.analysis.timing.hangs import find_hang
from gpuwatch.analysis.timing.idle_time import idle_seconds
from gpuwatch.analysis.timing.ledger import Ledger, make_ledger
from gpuwatch.analysis.timing.phases import find_phases
from gpuwatch.analysis.timing.rank_waits import find_waits
from gpuwatch.analysis.timing.samples import Samples


class MeasuredRun:
    def __init__(self, job: Job) -> None:
        self.job, self.inventory = job, GpuInventory(job)
        self.samples = {process: Samples(process, find_phases(process, job.seconds)) for process in job.processes}
        self.hang = find_hang(job, self.inventory, self.samples)
        if self.hang:
            self.samples = {
                each: Samples(each, find_phases(each, job.seconds, self.hang.since)) for each in job.processes
            }
        # The process that represents the job: rank 0, or the one with the most steps.
        self.lead = next(iter(job.ranks.values()), None) or max(job.processes, key=self.steps, default=None)
        self.earlier = EarlierTime(job, self.inventory.gpus)
        self._cores: dict[Process, Cores] = {}
        self._on_host: dict[str, list[Samples]] = defaultdict(list)
        for process, samples in self.samples.items():
            self._on_host[process.host].append(samples)

        sampled = {}
        for gpu in (gpu for gpu in self.inventory.gpus if gpu.processes):
            samples = self.samples[max(gpu.processes, key=self.steps)]
            if samples.long_enough and (idle := idle_seconds(samples, gpu)) is not None:
                sampled[gpu] = samples, idle
        ranks = {process: self.samples[process] for process in job.ranks.values()}
        idle_of_ranks = _idle_of_each_rank(sampled, self.samples)
        self.waits = find_waits(ranks, idle_of_ranks)
        add_gpu_waits(self.waits, ranks, idle_of_ranks)
        self.ledgers: dict[Gpu, Ledger] = {
            gpu: make_ledger(gpu, each, idle, self.waits, self.cores(each.process))
            for gpu, (each, idle) in sampled.items()
        }

    def steps(self, process: Process) -> int:
        steps = self.samples[process].phases.steps
        return steps.total if steps else 0

    def cores(self, process: Process) -> Cores:
        if process not in self._cores:
            self._cores[process] = find_cores(self.samples[process], self._on_host[process.host])
        return self._cores[process]


def _idle_of_each_rank(
    sampled: dict[Gpu, tuple[Samples, np.ndarray]], samples: dict[Process, Samples]
) -> dict[Process, np.ndarray]:
    """Where ranks share a GPU, NVML counts one rank's wait as work, so only a rank's own queue shows its idle time."""
    idle = {each.process: seconds for each, seconds in sampled.values()}
    for gpu in (gpu for gpu in sampled if len(gpu.processes) > 1):
        idle |= {each: samples[each].seconds * samples[each].queue_empty(gpu.seen_by[each]) for each in gpu.processes}
    return idle
