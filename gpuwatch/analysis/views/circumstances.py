"""The run's circumstances: its hosts, its ranks, its crash, and what could not be measured."""

from __future__ import annotations

import re
from collections import defaultdict

from gpuwatch.analysis import words
from gpuwatch.analysis.board import titles
from gpuwatch.analysis.earlier import earlier_notes
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.hardware import mask_of
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.model import Crash, Host, RankRow
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.standing import standing
from gpuwatch.device_mask import MASK_VARIABLE
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Driver, Ended, Missing, Torch

_MOST_RANK_ROWS = 16
_NOTABLE_OFFSET = 0.05
_SHOWN_VARIABLES = ("CUDA", "OMP", "SLURM_JOB")


def hosts(job: Job) -> list[Host]:
    by_host: dict[str, list[Program]] = defaultdict(list)
    for each in (*job.programs, *job.everyone):
        by_host[each.host].append(each)
    return [Host(name=name, facts=_facts(job, programs)) for name, programs in by_host.items()]


def _facts(job: Job, programs: list[Program]) -> dict[str, str]:
    first, process = programs[0], programs[0].process
    torch = first.log.last(Torch)
    driver = next(filter(None, (each.log.last(Driver) for each in programs)), None)
    mask, offset = mask_of(first), job.clock_offsets.get(first.host, 0)
    facts = {}
    if driver:
        supported = f", CUDA up to {words.cuda_version(driver.cuda)}" if driver.cuda else ""
        facts["Driver"] = f"{driver.version or 'version unknown'}{supported}"
    if torch:
        built = f"for CUDA {torch.cuda}" if torch.cuda else f"for ROCm {torch.rocm}" if torch.rocm else "without CUDA"
        facts["torch"] = f"{torch.version}, built {built}"
    facts["CPU cores"] = f"{process.cores}" + (f", with a cgroup quota of {process.quota:g}" if process.quota else "")
    facts |= process.versions
    facts |= {name: value for name, value in process.environment.items() if value and name.startswith(_SHOWN_VARIABLES)}
    facts[MASK_VARIABLE] = "not set" if mask is None else mask or "empty"
    if abs(offset) >= _NOTABLE_OFFSET:
        facts["Clock"] = f"{offset:+.2f} s from the first host's, corrected for"
    return facts


def crash(evidence: Evidence) -> Crash | None:
    job = evidence.job
    if job.outcome != "crashed":
        return None
    program, death = job.crashed, job.death
    if death and not death.loader_worker:
        victim = death.program
        return Crash(
            kind=words.signal_name(death.signal),
            message="",
            location=victim.locate(standing(evidence.samples[victim]).stack) if victim else None,
            rank=victim.rank if victim and victim.world > 1 else None,
            signal=death.signal,
        )
    if program is None or program.raised is None:
        return Crash(kind="SystemExit", message="", location=None, exit_code=job.exit_code)
    raised = program.raised
    # An error from a replica or a worker ends with the original one, after its traceback.
    lines = raised.message.strip().split("\n")
    again = next((n for n, line in reversed(list(enumerate(lines))) if re.match(r"[\w.]+(Error|Exception): ", line)), 0)
    message = "\n".join(lines[again:]).removeprefix(f"{raised.kind}: ")
    location = (raised.replica_stack != NONE and program.locate(raised.replica_stack)) or program.locate(raised.stack)
    ended, rank = program.log.last(Ended), program.rank if program.world > 1 else None
    code = (ended and ended.exit_code) or job.exit_code
    message = "" if raised.kind == "SystemExit" and message == str(code) else message[:1000]
    return Crash(kind=raised.kind, message=message, location=location, rank=rank, exit_code=code)


def ranks(evidence: Evidence) -> list[RankRow]:
    job = evidence.job
    alike: dict[tuple[object, ...], tuple[RankRow, list[int]]] = {}
    for rank, program in job.ranks.items():
        samples, waited = evidence.samples[program], evidence.waits.waiting.get(program)
        state = "running" if job.running else "stopped"
        if job.outcome == "finished":
            state = "finished"
        elif program.has_ended:
            state = "finished" if not program.raised else "crashed" if job.outcome == "crashed" else "stopped"
        elif job.death and job.death.program is program:
            state = "crashed"
        row = RankRow(title="", state=state, steps=evidence.steps(program))
        if samples.long_enough and len(job.ranks) > 1 and program.events_of("meeting"):
            seconds = 0.0 if waited is None else waited[samples.steady].sum()
            row.waiting_share = float(seconds / samples.seconds[samples.steady].sum())
        if state != "finished":
            stands = standing(samples)
            row.activity = stands.activity.label
            row.location = program.locate(
                program.raised.stack if program.raised and state == "crashed" else stands.stack
            )
        steps = None if job.running else row.steps
        key = state, steps, str(row.location), row.activity, round((row.waiting_share or 0) * 5)
        alike.setdefault(key, (row, []))[1].append(rank)
    if job.missing_ranks:
        alike[()] = RankRow(title="", state="missing"), job.missing_ranks
    for row, members in alike.values():
        row.title = words.numbered("rank", members)
    ordered = sorted(alike.values(), key=lambda pair: len(pair[1]))
    kept = [*ordered[: _MOST_RANK_ROWS - 1], *ordered[_MOST_RANK_ROWS - 1 :][-1:]]
    return [row for row, _ in sorted(kept, key=lambda pair: pair[1][0])]


def notes(evidence: Evidence) -> list[str]:
    job, said = evidence.job, []
    if job.virtual:
        said.append("This was a dry run on virtual GPUs: it shows placement, and says nothing about GPU time.")
    if job.running:
        said.append(f"The job is still running; this covers its first {words.duration(job.seconds)}.")
    if untested := next((each for p in job.programs for each in p.log.all(Torch) if each.untested), None):
        said.append(f"gpuwatch has not been tested with torch {untested.version}.")
    if evidence.lead and not job.virtual and evidence.lead.trains and not evidence.samples[evidence.lead].long_enough:
        said.append("The run was too short to judge timing: that takes a second of steady steps or more.")
    for file in dict.fromkeys(p.short_path(file) for p in job.programs for file in p.changed_files):
        said.append(f"{file} was edited after the launch, so its lines are not quoted. Their numbers are as they were.")
    damage = [each.why for p in job.everyone for each in p.log.all(Missing) if each.what == sources.DAMAGED]
    said += [f"{why}." for why in damage[:3]] + [f"{len(damage) - 3} more places were skipped."] * (len(damage) > 3)
    said += earlier_notes(evidence)
    if job.restarted:
        who = words.numbered("Rank", (program.rank or 0 for program in job.restarted))
        said.append(f"{who} restarted; this covers the last attempt.")
    return said


def not_measured(evidence: Evidence) -> list[str]:
    job = evidence.job
    said = [
        f"{words.sentence(each.what)}: {each.why}." for program in job.everyone for each in program.log.all(Missing)
    ]
    if job.virtual:
        said.append(
            "Utilization, power and clocks: the GPUs were virtual. Memory counts tensors only, and is a lower bound."
        )
    elif unread := [board for board in evidence.hardware.boards if not board.hidden and not board.read_by]:
        said.append(f"NVML's readings of {titles(unread)}: it lists no card with that UUID.")
    if not job.running:
        for program in [each for each in job.programs if not each.has_ended][:4]:
            who = f"rank {program.rank}" if program.world > 1 else f"process {program.process.pid}"
            said.append(
                f"Whatever {who} did after {words.duration(program.end)}: its recording ends there, unfinished."
            )
    return list(dict.fromkeys(said))
