"""All that the rules may look at, worked out once."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from gpuwatch.analysis.board import Board
from gpuwatch.analysis.cores import Cores, find_cores
from gpuwatch.analysis.hangs import find_hang
from gpuwatch.analysis.hardware import Hardware
from gpuwatch.analysis.idleness import bit, idle_seconds
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.ledger import Account, open_account
from gpuwatch.analysis.phases import find_phases
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.samples import Samples
from gpuwatch.analysis.waits import find_waits


class Evidence:
    def __init__(self, job: Job) -> None:
        self.job, self.hardware = job, Hardware(job)
        self.samples = {program: Samples(program, find_phases(program, job.seconds)) for program in job.programs}
        self.hang = find_hang(job, self.hardware, self.samples)
        if self.hang:
            self.samples = {
                each: Samples(each, find_phases(each, job.seconds, self.hang.since)) for each in job.programs
            }
        # The process that speaks for the job where one must: rank 0, or the one with the most steps.
        self.lead = next(iter(job.ranks.values()), None) or max(job.programs, key=self.steps, default=None)
        self.failed_rules: dict[str, Exception] = {}
        self._cores: dict[Program, Cores] = {}
        self._on_host: dict[str, list[Samples]] = defaultdict(list)
        for program, samples in self.samples.items():
            self._on_host[program.host].append(samples)

        probed = {}
        for board in (board for board in self.hardware.boards if board.workers):
            samples = self.samples[max(board.workers, key=self.steps)]
            if samples.long_enough and (idle := idle_seconds(samples, board)) is not None:
                probed[board] = samples, idle
        ranks = {program: self.samples[program] for program in job.ranks.values()}
        self.waits = find_waits(ranks, _idle_of_each_rank(probed, self.samples))
        self.accounts: dict[Board, Account] = {
            board: open_account(board, each, idle, self.waits.waiting.get(each.program), self.cores(each.program))
            for board, (each, idle) in probed.items()
        }

    def steps(self, program: Program) -> int:
        steps = self.samples[program].phases.steps
        return steps.total if steps else 0

    def cores(self, program: Program) -> Cores:
        if program not in self._cores:
            self._cores[program] = find_cores(self.samples[program], self._on_host[program.host])
        return self._cores[program]


def _idle_of_each_rank(
    probed: dict[Board, tuple[Samples, np.ndarray]], samples: dict[Program, Samples]
) -> dict[Program, np.ndarray]:
    """Where ranks share a GPU, NVML counts one rank's wait as work, so only its own queue speaks for the other."""
    idle = {each.program: seconds for each, seconds in probed.values()}
    for board in (board for board in probed if len(board.workers) > 1):
        idle |= {
            each: samples[each].seconds * bit(samples[each], "empty", board.seen_by[each]) for each in board.workers
        }
    return idle
