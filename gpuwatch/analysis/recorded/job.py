"""Sorts a run's recordings into launchers, ranks and helpers, and says how the run ended."""

import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from signal import SIGINT
from typing import Literal, NamedTuple

from gpuwatch.analysis.diagnosis import Span
from gpuwatch.analysis.recorded.clock_alignment import clock_offsets, remove_drift
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.errors import GpuwatchError
from gpuwatch.recording import sources
from gpuwatch.recording.contents import Recording
from gpuwatch.recording.facts import CudaContext, Ended, Killed, Missing, Torch

_SILENT_SECONDS = 15.0  # a live process writes every second; a shared file system may lag
_SIGNALS = 32


class Death(NamedTuple):
    """A signal that gpuwatch neither sent nor passed on ended a process."""

    signal: int
    process: Process | None  # None for a process with no recording; for a loader's worker, its parent
    host: str
    time: float
    loader_worker: bool = False


class Job:
    def __init__(self, recordings: list[Recording], live: bool | None = None, window: Span | None = None) -> None:
        """`live` says whether the job still runs, if the caller knows. `window` is in seconds from the job's start."""
        self.goes_on_after_window = False
        if window:
            start, end = (min(each.info.started for each in recordings) + seconds for seconds in window)
            last = max(each.last_written for each in recordings)
            if start >= last:
                raise GpuwatchError(f"the window starts at {window[0]:g} s, and the run had ended by then")
            live, self.goes_on_after_window = live or end < last or None, end < last
            recordings = [each.between(start, end) for each in recordings if each.info.started < end]
        self.all_processes = [Process(each) for each in recordings]
        self.launchers = [each for each in self.all_processes if each.info.role == "launcher"]
        self.scripts = [each for each in self.all_processes if each.info.role == "script"]
        working = [each for each in self.scripts if each.trains or each.facts.all(CudaContext) or each.world > 1]
        _refuse_mixed_runs(self.all_processes, working)
        self.processes, self.restarted = _latest_attempts(working or self.scripts[-1:])
        self.world = max((process.world for process in self.processes), default=1)
        self.ranks = {p.rank: p for p in self.processes if p.rank is not None and p.world > 1}
        self.missing_ranks = sorted(set(range(self.world)) - set(self.ranks)) if self.ranks else []
        self.virtual = any(each.info.virtual_gpus for each in self.all_processes)
        self.clock_offsets = clock_offsets(list(self.ranks.values()))
        self.started = min(each.info.started - self.clock_offsets.get(each.host, 0) for each in self.all_processes)
        for each in self.all_processes:
            each.set_origin(self.started + self.clock_offsets.get(each.host, 0))
        remove_drift(list(self.ranks.values()))
        self.seconds = max(max(each.end for each in self.all_processes), 1e-3)
        self.since = max(each.since for each in self.all_processes)
        self.too_large = any(recording.too_large for recording in recordings)  # so `since` is not the user's choice
        self._live = live
        self.unrecorded_processes = [why for each in self.launchers if (why := each.failures.get(sources.CAPTURE))]

    @cached_property
    def why_unrecorded(self) -> str | None:
        """If nothing at all is known of what the job ran on its GPUs."""
        if any(torch.rocm for process in self.processes for torch in process.facts.all(Torch)):
            return "This run was not measured: its torch is built for ROCm, and gpuwatch supports only NVIDIA GPUs."
        failed = [process.failures.get(sources.CAPTURE) for process in self.processes]
        reasons = [*self.unrecorded_processes, *filter(None, failed)]
        if reasons and (all(failed) or not any(process.trains for process in self.processes)):
            return f"This run was not recorded: {reasons[0]}."
        under_way = any(each.facts.all(Torch) or each.has_ended for each in self.processes)
        if self.processes and not self.running and not under_way:
            return "This run was not recorded: its recording ends within the first second."
        if not self.scripts:
            return (
                "This run was not recorded: no process imported torch under gpuwatch. "
                "Python's -I and -E options stop gpuwatch from loading, and so does a command that resets PYTHONPATH."
            )
        return None

    @cached_property
    def exit_code(self) -> int | None:
        codes = [ended.exit_code for each in self.launchers or self.processes for ended in each.facts.all(Ended)]
        return next(filter(None, codes), codes[0]) if codes else None

    @cached_property
    def running(self) -> bool:
        if self._live is not None:
            return self._live
        unended = [each for each in self.launchers or self.processes if not each.has_ended]
        # A launcher whose last batch is damaged has lost the record of its end.
        if all(each.has_ended for each in self.processes):
            unended = [each for each in unended if sources.DAMAGED not in (m.what for m in each.facts.all(Missing))]
        return any(time.time() - each.last_written < _SILENT_SECONDS for each in unended)

    @cached_property
    def crashed(self) -> Process | None:
        """The first to raise: the other ranks and the launcher only follow it."""
        if self.exit_code == 0:
            return None
        for candidates in (self.processes, self.scripts if self.exit_code else []):
            raised = [(p.at(p.raised.time), n) for n, p in enumerate(candidates) if p.raised and not _interrupted(p)]
            if raised:
                return candidates[min(raised)[1]]
        return None

    @cached_property
    def asked_to_stop(self) -> bool:
        """By --stop-after, by a signal to the launcher, or by Ctrl-C."""
        by_launcher = any(ended.stopped for each in self.launchers for ended in each.facts.all(Ended))
        by_ctrl_c = self.exit_code in (-SIGINT, 128 + SIGINT) or any(map(_interrupted, self.scripts))
        return by_launcher or (by_ctrl_c and (self.crashed is None or any(map(_interrupted, self.processes))))

    @cached_property
    def death(self) -> Death | None:
        """The signal that ended the job, unless it only followed another process's exception."""
        if self.running or self.asked_to_stop or self.exit_code == 0:
            return None
        first = min(self._deaths(), key=lambda death: death.time, default=None)
        crashed = self.crashed
        # A parent raises because its child was killed, and that exception is only a consequence.
        if first and crashed and crashed.raised and not crashed.facts.all(Killed):
            return first if first.time < crashed.at(crashed.raised.time) else None
        return first

    def _deaths(self) -> Iterator[Death]:
        for reporter in self.all_processes:
            unended = [each for each in self.processes if each.host == reporter.host and not each.has_ended]
            first_silent = min(unended, key=lambda each: each.end, default=None)
            for killed in reporter.facts.all(Killed):
                victim = next((each for each in unended if each.info.pid == killed.pid), None)
                if killed.loader_worker:
                    victim = reporter
                elif killed.pid is None and reporter.info.role == "launcher":
                    victim = first_silent
                time = reporter.at(killed.time) if victim is None or killed.loader_worker else victim.end
                yield Death(killed.signal, victim, reporter.host, time, killed.loader_worker)
            ended = reporter.facts.last(Ended) if reporter.info.role == "launcher" else None
            code = (ended and ended.exit_code) or 0
            # A shell exits with 128 plus the signal's number. A script may do so too, but it closes its recording.
            if code < 0 or (128 < code < 128 + _SIGNALS and first_silent):
                yield Death(-code if code < 0 else code - 128, first_silent, reporter.host, reporter.end)

    @cached_property
    def outcome(self) -> Literal["finished", "running", "crashed", "stopped"]:
        if self.running:
            return "running"
        if self.asked_to_stop:
            return "stopped"
        if self.crashed or self.death or self.exit_code:
            return "crashed"
        ended = self.exit_code == 0 or all(each.has_ended for each in self.processes or self.launchers)
        return "finished" if ended else "stopped"


def _interrupted(process: Process) -> bool:
    return process.raised is not None and process.raised.kind == "KeyboardInterrupt"


def _refuse_mixed_runs(all_processes: list[Process], working: list[Process]) -> None:
    """Nodes that ran without a common run id still make one job, if their ranks fit together."""
    run_ids = {each.info.run_id for each in all_processes}
    if len(run_ids) > 1:
        ranks = [each for each in working if each.world > 1]
        owners = Counter(rank for rank, _ in {(each.rank, each.info.run_id) for each in ranks})
        fit = {each.info.run_id for each in ranks} == run_ids and len({each.world for each in ranks}) == 1
        if not fit or max(owners.values()) > 1:
            raise GpuwatchError(f"this folder holds {len(run_ids)} different runs: name the folder of one")


def _latest_attempts(processes: list[Process]) -> tuple[list[Process], list[Process]]:
    """Splits off the processes that a restart replaced."""
    alone = [process for process in processes if process.world == 1]
    ranks = [process for process in processes if process.world > 1]
    # A rank's children inherit RANK, so one that has not joined counts only if none has.
    joined = {process.rank for process in ranks if process.process_group}
    failed_early = [
        process for process in ranks if process.raised and not process.process_group and process.rank in joined
    ]
    ranks = [process for process in ranks if process.process_group or process.rank not in joined]
    if not ranks:
        return alone, []
    world = ranks[-1].world
    latest = {process.rank: process for process in ranks if process.world == world}
    replaced = [process for process in failed_early + ranks if latest.get(process.rank) is not process]
    return sorted(latest.values(), key=lambda process: process.rank or 0) + [p for p in alone if p.trains], replaced
