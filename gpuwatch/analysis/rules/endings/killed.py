"""A signal ended a process of the job."""

from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.recorded.host_memory import HostMemory, find_host_memory, resident_growth
from gpuwatch.analysis.recorded.job import Death
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Order, Rule
from gpuwatch.analysis.rules.helpers import gpus_used, ids, quote_line
from gpuwatch.analysis.timing.last_position import last_position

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
    "SIGABRT": "A library aborted, and it usually says why in the last lines of the script's output.",
    "SIGBUS": "Shared memory may be full. Give the container more with `--shm-size`, or use fewer DataLoader workers.",
}
_FIND_THE_SENDER = (
    "Find out who sent it: a scheduler at its time or memory limit (`sacct` in Slurm), "
    "a program that guards the host's memory (`journalctl`), or a person."
)


@Rule("killed", Family.ENDINGS, order=Order.IS_THE_CRASH)
def killed(run: MeasuredRun) -> Findings:
    """Cause: a signal that gpuwatch neither sent nor passed on ended the script, a rank or a DataLoader's worker.
    Proof: the process's parent saw the signal. The finding gives the last line, and the host's memory use and limit.
    It names the out-of-memory killer only if Linux counted a kill at that time. With `watch()` alone, no process is
    left to see the signal, so the report says only that the recording breaks off.
    Fix: it depends on the signal.
    """
    job, death = run.job, run.job.death
    if death is None:
        return
    name, process, memory = words.signal_name(death.signal), death.process, find_host_memory(job, death.host)
    facts, frame = [], None
    if process:
        frame = process.stacks.user_frame(last_position(run.samples[process]).stack)
        steps = words.count(run.steps(process), "step")
        place = f", mostly at {quote_line(process, frame)}" if frame else ""
        facts.append(f"{words.sentence(process.name_in_job)} was last seen after {steps}{place}.")
    facts += _what_memory_shows(death, memory)
    out_of_memory = name == "SIGKILL" and memory is not None and memory.ran_out
    finished = [each.has_ended and not each.raised for each in job.processes]
    at_exit = process is None and name in _FIXES and bool(finished) and all(finished)
    title = f"The script had finished, and {name} ended it while Python was shutting down." if at_exit else None
    yield Finding(
        severity="critical",
        devices=ids(gpus_used(run, job.processes)),
        title=title or f"{_victim(death)} was ended by {name}{' when the host ran out of memory' * out_of_memory}.",
        evidence=facts,
        fix=_USE_LESS_MEMORY if out_of_memory else _FIXES.get(name, _FIND_THE_SENDER),
        measurements={"signal": death.signal},
        location=process.code.location_of(frame) if process else None,
        explains_crash=True,
    )


def _victim(death: Death) -> str:
    if death.process is None:
        return "A process of the job"
    name = death.process.name_in_job
    return f"A DataLoader worker of {name}" if death.loader_worker else words.sentence(name)


def _what_memory_shows(death: Death, memory: HostMemory | None) -> Iterator[str]:
    if memory:
        yield memory.describe()
    if death.process and (growth := resident_growth(death.process)):
        first, last = map(words.size, growth)
        yield f"While it trained, the process's own memory grew from {first} to {last}."
    if memory and memory.kills is not None and words.signal_name(death.signal) == "SIGKILL":
        if memory.kills:
            yield f"Linux's out-of-memory killer ended {words.count(memory.kills, 'process')} at that time."
        else:
            yield "Linux's out-of-memory killer ended no process at that time, so something else sent the signal."
