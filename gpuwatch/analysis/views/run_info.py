"""The run's circumstances: its hosts, its ranks, its crash, and what could not be measured."""

import re
from collections import defaultdict

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Crash, Host, RankRow
from gpuwatch.analysis.gpus.gpu import titles
from gpuwatch.analysis.gpus.inventory import mask_of
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.last_position import last_position
from gpuwatch.device_mask import VISIBLE_DEVICES
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, Driver, Ended, Frame, Missing, Torch

_MOST_RANK_ROWS = 16
_NOTABLE_OFFSET = 0.05
_SHOWN_VARIABLES = ("CUDA", "OMP", "SLURM_JOB")


def hosts(job: Job) -> list[Host]:
    by_host: dict[str, list[Process]] = defaultdict(list)
    for each in (*job.processes, *job.all_processes):
        by_host[each.host].append(each)
    return [Host(name=name, facts=_facts(job, processes)) for name, processes in by_host.items()]


def _facts(job: Job, processes: list[Process]) -> dict[str, str]:
    first, info = processes[0], processes[0].info
    torch = first.facts.last(Torch)
    driver = next(filter(None, (each.facts.last(Driver) for each in processes)), None)
    mask, offset = mask_of(first), job.clock_offsets.get(first.host, 0)
    facts = {}
    if driver:
        supported = f", CUDA up to {words.cuda_version(driver.cuda)}" if driver.cuda else ""
        facts["Driver"] = f"{driver.version or 'version unknown'}{supported}"
    if torch:
        built = f"for CUDA {torch.cuda}" if torch.cuda else f"for ROCm {torch.rocm}" if torch.rocm else "without CUDA"
        facts["torch"] = f"{torch.version}, built {built}"
    facts["CPU cores"] = f"{info.cores}" + (f", with a cgroup quota of {info.quota:g}" if info.quota else "")
    facts |= info.versions
    facts |= {name: value for name, value in info.environment.items() if value and name.startswith(_SHOWN_VARIABLES)}
    facts[VISIBLE_DEVICES] = "not set" if mask is None else mask or "empty"
    if abs(offset) >= _NOTABLE_OFFSET:
        facts["Clock"] = f"{offset:+.2f} s from the first host's; times are corrected for this"
    return facts


def crash(run: MeasuredRun) -> Crash | None:
    job = run.job
    if job.outcome != "crashed":
        return None
    process, death = job.crashed, job.death
    if death and not death.loader_worker:
        victim = death.process
        return Crash(
            kind=words.signal_name(death.signal),
            message="",
            location=victim.stacks.locate(last_position(run.samples[victim]).stack) if victim else None,
            rank=victim.rank if victim and victim.world > 1 else None,
            signal=death.signal,
        )
    if process is None or process.raised is None:
        return Crash(kind="SystemExit", message="", location=None, exit_code=job.exit_code)
    raised = process.raised
    # An error from a replica or a worker ends with the original one, after its traceback.
    lines = raised.message.strip().split("\n")
    again = next((n for n, line in reversed(list(enumerate(lines))) if re.match(r"[\w.]+(Error|Exception): ", line)), 0)
    message = "\n".join(lines[again:]).removeprefix(f"{raised.kind}: ")
    location = process.stacks.locate(raised.replica_stack, raised.stack)
    ended, rank = process.facts.last(Ended), process.rank if process.world > 1 else None
    code = (ended and ended.exit_code) or job.exit_code
    message = "" if raised.kind == "SystemExit" and message == str(code) else message[:1000]
    return Crash(kind=raised.kind, message=message, location=location, rank=rank, exit_code=code)


def ranks(run: MeasuredRun) -> list[RankRow]:
    job = run.job
    alike: dict[tuple[object, ...], tuple[RankRow, list[int]]] = {}
    for rank, process in job.ranks.items():
        samples = run.samples[process]
        state = "running" if job.running else "stopped"
        if job.outcome == "finished":
            state = "finished"
        elif process.has_ended:
            state = "finished" if not process.raised else "crashed" if job.outcome == "crashed" else "stopped"
        elif job.death and job.death.process is process:
            state = "crashed"
        row = RankRow(title="", state=state, steps=run.steps(process))
        if samples.long_enough and len(job.ranks) > 1 and process.events.of(COLLECTIVE):
            row.waiting_share = run.waits.share(samples)
        if state != "finished":
            position = last_position(samples)
            row.activity = position.activity.label
            row.location = process.stacks.locate(
                process.raised.stack if process.raised and state == "crashed" else position.stack
            )
        steps = None if job.running else row.steps
        key = state, steps, row.location and row.location.place, row.activity, round((row.waiting_share or 0) * 5)
        alike.setdefault(key, (row, []))[1].append(rank)
    if job.missing_ranks:
        alike[()] = RankRow(title="", state="missing"), job.missing_ranks
    for row, members in alike.values():
        row.title = words.numbered("rank", members)
    ordered = sorted(alike.values(), key=lambda pair: len(pair[1]))
    kept = [*ordered[: _MOST_RANK_ROWS - 1], *ordered[_MOST_RANK_ROWS - 1 :][-1:]]
    return [row for row, _ in sorted(kept, key=lambda pair: pair[1][0])]


def notes(run: MeasuredRun) -> list[str]:
    job, lines = run.job, []
    if job.virtual:
        lines.append("This was a dry run on virtual GPUs: it shows placement, and says nothing about GPU time.")
    if job.goes_on_after_window:
        lines.append(f"This shows the job as it was after {words.duration(job.seconds)}, while it was still running.")
    elif job.running:
        lines.append(f"The job is still running; this covers its first {words.duration(job.seconds)}.")
    if run.lead and run.lead.trains and not any(frame.user for frame in run.lead.facts.all(Frame)):
        lines.append("No line of your own code was seen. If it is an installed package, name it with `--package NAME`.")
    if untested := next((each for p in job.processes for each in p.facts.all(Torch) if each.untested), None):
        lines.append(f"gpuwatch has not been tested with torch {untested.version}.")
    if run.lead and not job.virtual and run.lead.trains and not run.samples[run.lead].long_enough:
        lines.append("The run was too short to judge timing: that takes a second of steady steps or more.")
    for file in dict.fromkeys(p.code.short_path(file) for p in job.processes for file in p.code.changed_files):
        lines.append(f"{file} was edited after the launch, so its lines are not quoted. Line numbers are from before.")
    damage = [each.why for p in job.all_processes for each in p.facts.all(Missing) if each.what == sources.DAMAGED]
    lines += [f"{why}." for why in damage[:3]]
    if len(damage) > 3:
        lines.append(f"{len(damage) - 3} more places were skipped.")
    lines += run.earlier.notes(run.steps(run.lead) if run.lead else 0)
    if job.restarted:
        who = words.numbered("Rank", (process.rank or 0 for process in job.restarted))
        lines.append(f"{who} restarted; this covers the last attempt.")
    return lines


def not_measured(run: MeasuredRun) -> list[str]:
    job = run.job
    lines = [
        f"{words.sentence(each.what)}: {each.why}."
        for process in job.all_processes
        for each in process.facts.all(Missing)
    ]
    if job.virtual:
        lines.append(
            "Utilization, power and clocks: the GPUs were virtual. Memory counts tensors only, and is a lower bound."
        )
    elif unread := [gpu for gpu in run.inventory.gpus if not gpu.hidden and not gpu.read_by]:
        lines.append(f"NVML's readings of {titles(unread)}: it lists no GPU with that UUID.")
    if not job.running:
        for process in [each for each in job.processes if not each.has_ended][:4]:
            who = f"rank {process.rank}" if process.world > 1 else f"process {process.info.pid}"
            lines.append(
                f"Whatever {who} did after {words.duration(process.end)}: its recording ends there, unfinished."
            )
    return list(dict.fromkeys(lines))
