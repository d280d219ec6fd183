"""Finds what a recording lacks, so that the report does not claim "No fault found" without evidence."""

from collections.abc import Iterator

from gpuwatch.analysis import words
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.host_memory import find_host_memory
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.timing.last_position import last_activity, last_alive, last_position
from gpuwatch.recording import sources

LONG_SILENCE = 10.0
# The verdict is valid without these, because they only add detail to a finding.
_DETAILS = (sources.HOST_MEMORY, sources.EXCEPTION, sources.REPLICA_ERRORS, sources.TRANSFERS)


def blind_spots(run: MeasuredRun, failed_rules: dict[str, Exception]) -> list[str]:
    """A sentence for each gap, the most serious first."""
    job = run.job
    if unrecorded := job.why_unrecorded:
        return [unrecorded]
    gaps = [f"A process of the job was not recorded: {why}." for why in job.unrecorded_processes]
    gaps += [
        f"The recording lacks {what}: {why}."
        for process in job.processes
        for what, why in process.failures.items()
        if what not in _DETAILS and not what.startswith(sources.NVML)
    ]
    if job.missing_ranks:
        gaps.append(f"There is no recording of {words.numbered('rank', job.missing_ranks)} of {job.world}.")
    # A rule may also fail on a fact that refers to a lost one, which is already reported above.
    failed = [] if any(sources.DAMAGED in p.failures for p in job.processes) else failed_rules.items()
    gaps += [f"The rule `{name}` failed, which is a bug in gpuwatch: {error!r}." for name, error in failed]
    return list(dict.fromkeys([*gaps, *run.earlier.much_idler(), *_doubts_about_the_end(run)]))


def all_work_was_seen(job: Job, gpu: Gpu) -> bool:
    """Whether a GPU on which no work was recorded really had none."""
    if job.why_unrecorded or job.unrecorded_processes or job.missing_ranks:
        return False
    return not any(
        not process.failures.keys().isdisjoint((sources.DEVICES, sources.DAMAGED))
        or (sources.MODULES in process.failures and gpu.context_of(process))
        for process in gpu.seen_by
    )


def _doubts_about_the_end(run: MeasuredRun) -> Iterator[str]:
    job, lead = run.job, run.lead
    if lead is None or run.hang or job.outcome == "crashed":
        return
    for process in job.processes:
        cut_off = job.seconds - process.end > LONG_SILENCE or (job.outcome == "stopped" and not job.asked_to_stop)
        if cut_off and not process.has_ended and not job.running:
            location = process.stacks.locate(last_position(run.samples[process]).stack)
            memory = find_host_memory(job, process.host)
            yield (
                f"The recording of {process.name_in_job} breaks off after {words.duration(process.end)}"
                f"{words.at(location)}, as it does when a process is killed.{f' {memory.describe()}' if memory else ''}"
            )
            return
    if job.outcome == "finished":
        return
    samples = run.samples[lead]
    since, steps = max(map(last_activity, run.samples.values())), samples.phases.steps
    where = words.at(lead.stacks.locate(last_position(samples, since).stack), ", and spent most of that time at ")
    longest_step = steps.longest_gap if steps else 0.0
    if not any(each.process.events or each.steady.any() for each in run.samples.values()):
        yield f"It ran no model and made no step in its {words.duration(job.seconds)}{where}."
    elif (silence := last_alive(samples) - since) > max(LONG_SILENCE, 2 * longest_step):
        yield f"It made no step in its last {words.duration(silence)}{where}."
