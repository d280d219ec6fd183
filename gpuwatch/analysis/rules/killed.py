"""A signal ended a process of the job."""

from __future__ import annotations

from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.host_memory import HostMemory, find_host_memory, resident_growth
from gpuwatch.analysis.job import Death
from gpuwatch.analysis.model import Finding
from gpuwatch.analysis.rules.common import boards_used, ids, quote_line
from gpuwatch.analysis.standing import standing

_NATIVE_CRASH = (
    "Native code crashed, in torch or in another library. Run again with `PYTHONFAULTHANDLER=1` to see the exact line."
)
_USE_LESS_MEMORY = (
    "Use less of the host's memory, or ask for more (`--mem` in Slurm, `--memory` in Docker). "
    "Look for a list or a cache that grows at each step, and remember that each DataLoader worker needs memory too."
)
_FIXES = {
    "SIGSEGV": _NATIVE_CRASH,
    "SIGILL": _NATIVE_CRASH,
    "SIGFPE": _NATIVE_CRASH,
    "SIGABRT": "A library gave up, and it usually says why in the last lines of the script's output.",
    "SIGBUS": "Shared memory may be full. Give the container more with `--shm-size`, or use fewer DataLoader workers.",
}
_FIND_THE_SENDER = (
    "Find out who sent it: a scheduler at its time or memory limit (`sacct` in Slurm), "
    "a program that guards the host's memory (`journalctl`), or a person."
)


def killed(evidence: Evidence) -> Iterator[Finding]:
    job, death = evidence.job, evidence.job.death
    if death is None:
        return
    name, program, memory = words.signal_name(death.signal), death.program, find_host_memory(job, death.host)
    facts, frame = [], None
    if program:
        frame = program.user_frame(standing(evidence.samples[program]).stack)
        steps = words.count(evidence.steps(program), "step")
        place = f", mostly at {quote_line(program, frame)}" if frame else ""
        facts.append(f"{words.sentence(program.name_in_job)} was last seen after {steps}{place}.")
    facts += _what_memory_shows(death, memory)
    out_of_memory = name == "SIGKILL" and memory is not None and memory.ran_out
    finished = [each.has_ended and not each.raised for each in job.programs]
    at_exit = program is None and name in _FIXES and bool(finished) and all(finished)
    title = f"The script had finished, and {name} ended it while Python was shutting down." if at_exit else None
    yield Finding(
        id="killed",
        severity="critical",
        devices=ids(boards_used(evidence, job.programs)),
        title=title or f"{_victim(death)} was ended by {name}{' when the host ran out of memory' * out_of_memory}.",
        evidence=facts,
        fix=_USE_LESS_MEMORY if out_of_memory else _FIXES.get(name, _FIND_THE_SENDER),
        location=program.location_of(frame) if program else None,
        explains_crash=True,
    )


def _victim(death: Death) -> str:
    if death.program is None:
        return "A process of the job"
    name = death.program.name_in_job
    return f"A DataLoader worker of {name}" if death.loader_worker else words.sentence(name)


def _what_memory_shows(death: Death, memory: HostMemory | None) -> Iterator[str]:
    if memory:
        yield memory.describe()
    if death.program and (growth := resident_growth(death.program)):
        first, last = map(words.size, growth)
        yield f"While it trained, the process's own memory grew from {first} to {last}."
    if memory and memory.kills is not None and words.signal_name(death.signal) == "SIGKILL":
        if memory.kills:
            yield f"Linux's out-of-memory killer ended {words.count(memory.kills, 'process')} at that time."
        else:
            yield "Linux's out-of-memory killer ended no process at that time, so something else sent the signal."
