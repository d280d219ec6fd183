"""What a recording lacks. "No fault found" is a claim, and none of these runs can support it."""

from __future__ import annotations

from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.board import Board
from gpuwatch.analysis.earlier import idler_earlier
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.host_memory import find_host_memory
from gpuwatch.analysis.job import Job
from gpuwatch.analysis.standing import last_activity, last_alive, standing
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Torch

LONG_SILENCE = 10.0
# Without these the verdict stands: they only add detail to a finding.
_DETAILS = (sources.HOST_MEMORY, sources.EXCEPTION, sources.REPLICA_ERRORS)


def gaps(evidence: Evidence) -> list[str]:
    """A sentence for each, the widest first."""
    job = evidence.job
    if unrecorded := why_unrecorded(job):
        return [unrecorded]
    said = [f"A process of the job was not recorded: {why}." for why in _unrecorded_processes(job)]
    said += [
        f"The recording lacks {what}: {why}."
        for program in job.programs
        for what, why in program.failures.items()
        if what not in _DETAILS and not what.startswith(sources.NVML)
    ]
    if job.missing_ranks:
        said.append(f"There is no recording of {words.numbered('rank', job.missing_ranks)} of {job.world}.")
    # A rule may also fail on a fact that refers to a lost one, which has been said above.
    failed = [] if any(sources.DAMAGED in p.failures for p in job.programs) else evidence.failed_rules.items()
    said += [f"The rule `{name}` failed, which is a bug in gpuwatch: {error!r}." for name, error in failed]
    return list(dict.fromkeys([*said, *idler_earlier(evidence), *_doubts_about_the_end(evidence)]))


def why_unrecorded(job: Job) -> str | None:
    """If nothing at all is known of what the job ran on its GPUs."""
    if any(torch.rocm for program in job.programs for torch in program.log.all(Torch)):
        return "This run was not measured: its torch is built for ROCm, and gpuwatch supports only NVIDIA GPUs."
    failed = [program.failures.get(sources.CAPTURE) for program in job.programs]
    reasons = [*_unrecorded_processes(job), *filter(None, failed)]
    if reasons and (all(failed) or not any(program.trains for program in job.programs)):
        return f"This run was not recorded: {reasons[0]}."
    if job.programs and not job.running and not any(each.log.all(Torch) or each.has_ended for each in job.programs):
        return "This run was not recorded: its recording ends within the first second."
    if not job.scripts:
        return (
            "This run was not recorded: no process imported torch under gpuwatch. "
            "Python's -I and -E options keep gpuwatch out, and so does a command that resets PYTHONPATH."
        )
    return None


def all_work_was_seen(job: Job, board: Board) -> bool:
    """Whether a GPU on which no work was recorded really had none."""
    if why_unrecorded(job) or _unrecorded_processes(job) or job.missing_ranks:
        return False
    return not any(
        not program.failures.keys().isdisjoint((sources.DEVICES, sources.DAMAGED))
        or (sources.MODULES in program.failures and board.context_of(program))
        for program in board.seen_by
    )


def _unrecorded_processes(job: Job) -> list[str]:
    return [each.failures[sources.CAPTURE] for each in job.launchers if sources.CAPTURE in each.failures]


def _doubts_about_the_end(evidence: Evidence) -> Iterator[str]:
    job, lead = evidence.job, evidence.lead
    if lead is None or evidence.hang or job.outcome == "crashed":
        return
    for program in job.programs:
        cut_off = job.seconds - program.end > LONG_SILENCE or (job.outcome == "stopped" and not job.asked_to_stop)
        if cut_off and not program.has_ended and not job.running:
            location = program.locate(standing(evidence.samples[program]).stack)
            memory = find_host_memory(job, program.host)
            yield (
                f"The recording of {program.name_in_job} breaks off after {words.duration(program.end)}"
                f"{words.at(location)}, as it does when a process is killed.{f' {memory.describe()}' if memory else ''}"
            )
            return
    if job.outcome == "finished":
        return
    samples = evidence.samples[lead]
    since, steps = max(map(last_activity, evidence.samples.values())), samples.phases.steps
    where = words.at(lead.locate(standing(samples, since).stack), ", and spent most of that time at ")
    longest_step = steps.longest_gap if steps else 0.0
    if not any(each.program.events or each.steady.any() for each in evidence.samples.values()):
        yield f"It ran no model and made no step in its {words.duration(job.seconds)}{where}."
    elif (silence := last_alive(samples) - since) > max(LONG_SILENCE, 2 * longest_step):
        yield f"It made no step in its last {words.duration(silence)}{where}."
