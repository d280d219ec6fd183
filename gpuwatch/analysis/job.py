"""Sorts a run's recordings into launchers, ranks and helpers, and says how the run ended."""

from __future__ import annotations

import time
from collections import Counter
from functools import cached_property
from typing import Literal

from gpuwatch.analysis.clocks import clock_offsets, remove_drift
from gpuwatch.analysis.program import Program
from gpuwatch.errors import GpuwatchError
from gpuwatch.recording.facts import Context, Ended
from gpuwatch.recording.reader import Log

_SILENT_SECONDS = 15.0  # a live process writes every second; a shared file system may lag
_STOPPING_SIGNALS = (1, 2, 3, 9, 10, 12, 15)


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
        self._live = live

    @cached_property
    def exit_code(self) -> int | None:
        codes = [ended.exit_code for each in self.launchers for ended in each.log.all(Ended)]
        return next(filter(None, codes), codes[0]) if codes else None

    @cached_property
    def running(self) -> bool:
        if self._live is not None:
            return self._live
        unended = [each for each in self.launchers or self.programs if not each.has_ended]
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
    def outcome(self) -> Literal["finished", "running", "crashed", "stopped"]:
        if self.running:
            return "running"
        code = self.exit_code
        asked_to = any(ended.stopped for each in self.launchers for ended in each.log.all(Ended))
        by_signal = code is not None and (-code in _STOPPING_SIGNALS or code - 128 in _STOPPING_SIGNALS)
        if asked_to or by_signal or any(map(_interrupted, self.programs)):
            return "stopped"
        if self.crashed:
            return "crashed"
        if code is None:
            return "finished" if all(each.has_ended for each in self.launchers or self.programs) else "stopped"
        return "finished" if code == 0 else "stopped" if any(map(_interrupted, self.scripts)) else "crashed"


def _interrupted(program: Program) -> bool:
    return program.raised is not None and program.raised.kind in ("KeyboardInterrupt", "SignalException")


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
