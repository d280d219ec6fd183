"""Sorts a run's recordings into launchers, ranks and helpers, and says how the run ended."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from signal import SIGINT
from typing import Literal, NamedTuple

from gpuwatch.analysis.clocks import clock_offsets, remove_drift
from gpuwatch.analysis.program import Program
from gpuwatch.errors import GpuwatchError
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Context, Ended, Killed, Missing
from gpuwatch.recording.log import Log

_SILENT_SECONDS = 15.0  # a live process writes every second; a shared file system may lag
_SIGNALS = 32


class Death(NamedTuple):
    """A signal that gpuwatch neither sent nor passed on ended a process."""

    signal: int
    program: Program | None  # None for a process with no recording; for a loader's worker, its parent
    host: str
    time: float
    loader_worker: bool = False


class Job:
    def __init__(self, logs: list[Log], live: bool | None = None) -> None:
        """`live` says whether the job still runs, if the caller knows."""
        self.everyone = [Program(log) for log in logs]
        self.launchers = [each for each in self.everyone if each.process.role == "launcher"]
        self.scripts = [each for each in self.everyone if each.process.role == "script"]
        working = [each for each in self.scripts if each.trains or each.log.all(Context) or each.world > 1]
        _refuse_mixed_runs(self.everyone, working)
        self.programs, self.restarted = _latest_attempts(working or self.scripts[-1:])
        self.world = max((program.world for program in self.programs), default=1)
        self.ranks = {p.rank: p for p in self.programs if p.rank is not None and p.world > 1}
        self.missing_ranks = sorted(set(range(self.world)) - set(self.ranks)) if self.ranks else []
        self.virtual = any(each.process.virtual_gpus for each in self.everyone)
        self.clock_offsets = clock_offsets(list(self.ranks.values()))
        self.started = min(each.process.started - self.clock_offsets.get(each.host, 0) for each in self.everyone)
        for each in self.everyone:
            each.set_origin(self.started + self.clock_offsets.get(each.host, 0))
        remove_drift(list(self.ranks.values()))
        self.seconds = max(max(each.end for each in self.everyone), 1e-3)
        self.since = max(each.since for each in self.everyone)
        self.too_large = any(log.too_large for log in logs)  # and so nobody asked for the end alone
        self._live = live

    @cached_property
    def exit_code(self) -> int | None:
        codes = [ended.exit_code for each in self.launchers or self.programs for ended in each.log.all(Ended)]
        return next(filter(None, codes), codes[0]) if codes else None

    @cached_property
    def running(self) -> bool:
        if self._live is not None:
            return self._live
        unended = [each for each in self.launchers or self.programs if not each.has_ended]
        # A launcher whose last batch is damaged has lost the record of its end.
        if all(each.has_ended for each in self.programs):
            unended = [each for each in unended if sources.DAMAGED not in (m.what for m in each.log.all(Missing))]
        return any(time.time() - each.log.last_written < _SILENT_SECONDS for each in unended)

    @cached_property
    def crashed(self) -> Program | None:
        """The first to raise: the other ranks and the launcher only follow it."""
        if self.exit_code == 0:
            return None
        for candidates in (self.programs, self.scripts if self.exit_code else []):
            raised = [(p.at(p.raised.time), n) for n, p in enumerate(candidates) if p.raised and not _interrupted(p)]
            if raised:
                return candidates[min(raised)[1]]
        return None

    @cached_property
    def asked_to_stop(self) -> bool:
        """By --stop-after, by a signal to the launcher, or by Ctrl-C."""
        by_launcher = any(ended.stopped for each in self.launchers for ended in each.log.all(Ended))
        by_ctrl_c = self.exit_code in (-SIGINT, 128 + SIGINT) or any(map(_interrupted, self.scripts))
        return by_launcher or (by_ctrl_c and (self.crashed is None or any(map(_interrupted, self.programs))))

    @cached_property
    def death(self) -> Death | None:
        """The signal that ended the job, unless it only followed another process's exception."""
        if self.running or self.asked_to_stop or self.exit_code == 0:
            return None
        first = min(self._deaths(), key=lambda death: death.time, default=None)
        crashed = self.crashed
        # A parent raises because its child was killed, and that exception is no cause of its own.
        if first and crashed and crashed.raised and not crashed.log.all(Killed):
            return first if first.time < crashed.at(crashed.raised.time) else None
        return first

    def _deaths(self) -> Iterator[Death]:
        for reporter in self.everyone:
            unended = [each for each in self.programs if each.host == reporter.host and not each.has_ended]
            first_silent = min(unended, key=lambda each: each.end, default=None)
            for killed in reporter.log.all(Killed):
                victim = next((each for each in unended if each.process.pid == killed.pid), None)
                if killed.loader_worker:
                    victim = reporter
                elif killed.pid is None and reporter.process.role == "launcher":
                    victim = first_silent
                time = reporter.at(killed.time) if victim is None or killed.loader_worker else victim.end
                yield Death(killed.signal, victim, reporter.host, time, killed.loader_worker)
            ended = reporter.log.last(Ended) if reporter.process.role == "launcher" else None
            code = (ended and ended.exit_code) or 0
            # A shell gives 128 and the signal's number. So may a script, but that one closes its recording.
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
        ended = self.exit_code == 0 or all(each.has_ended for each in self.programs or self.launchers)
        return "finished" if ended else "stopped"


def _interrupted(program: Program) -> bool:
    return program.raised is not None and program.raised.kind == "KeyboardInterrupt"


def _refuse_mixed_runs(everyone: list[Program], working: list[Program]) -> None:
    """Nodes that ran without a common run id still make one job, if their ranks fit together."""
    run_ids = {each.process.run_id for each in everyone}
    if len(run_ids) > 1:
        ranks = [each for each in working if each.world > 1]
        owners = Counter(rank for rank, _ in {(each.rank, each.process.run_id) for each in ranks})
        fit = {each.process.run_id for each in ranks} == run_ids and len({each.world for each in ranks}) == 1
        if not fit or max(owners.values()) > 1:
            raise GpuwatchError(f"this folder holds {len(run_ids)} different runs: name the folder of one")


def _latest_attempts(programs: list[Program]) -> tuple[list[Program], list[Program]]:
    """Splits off the processes that a restart replaced."""
    alone = [program for program in programs if program.world == 1]
    ranks = [program for program in programs if program.world > 1]
    # A rank's children inherit RANK, so one that has not joined counts only if none has.
    joined = {program.rank for program in ranks if program.joined}
    failed_early = [program for program in ranks if program.raised and not program.joined and program.rank in joined]
    ranks = [program for program in ranks if program.joined or program.rank not in joined]
    if not ranks:
        return alone, []
    world = ranks[-1].world
    latest = {program.rank: program for program in ranks if program.world == world}
    replaced = [program for program in failed_early + ranks if latest.get(program.rank) is not program]
    return sorted(latest.values(), key=lambda program: program.rank or 0) + [p for p in alone if p.trains], replaced
