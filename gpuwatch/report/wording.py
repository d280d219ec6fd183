"""Phrases that read the same in every format."""

from gpuwatch.analysis.diagnosis import Comparison, Crash, Diagnosis, Finding, GpuSummary, Pace, RankRow
from gpuwatch.analysis.words import NOT_MEASURED, count, duration, how_it_ended, percent, size

DRY_RUN = "Dry run: the GPUs were virtual."
_LONG_PHASE_SECONDS = 10.0
HOST_TIME_CAVEAT = "This is the training thread's time. It says nothing about a GPU."


def memory_use(gpu: GpuSummary, virtual: bool) -> str:
    """The peak and the capacity, as far as they are known."""
    if gpu.memory_peak is None:
        return NOT_MEASURED if gpu.memory_total is None else f"{size(gpu.memory_total)} in all"
    peak = f"at least {size(gpu.memory_peak)}" if virtual else size(gpu.memory_peak)
    return peak if gpu.memory_total is None else f"{peak} of {size(gpu.memory_total)}"


def cuda_index(gpu: GpuSummary) -> str:
    return "none" if gpu.cuda_index is None else gpu.label


def card_index(gpu: GpuSummary) -> str:
    return "unknown" if gpu.card_index is None else str(gpu.card_index)


def outcome(diagnosis: Diagnosis) -> str:
    verbs = {"finished": "finished in", "running": "still running after"}
    verb = verbs.get(diagnosis.outcome, f"{diagnosis.outcome} after")
    exit_code = f" (exit code {diagnosis.exit_code})" if diagnosis.exit_code else ""
    return f"{verb} {duration(diagnosis.seconds)}{exit_code}"


def step_time(pace: Pace | None) -> str:
    if pace is None:
        return NOT_MEASURED
    noise = "" if pace.step_seconds_error is None else f" (+/- {duration(pace.step_seconds_error)})"
    return f"{duration(pace.step_seconds)}{noise} per {pace.unit}"


def throughput(pace: Pace) -> str:
    samples = pace.rows_per_step
    rate = f", {samples / pace.step_seconds:,.0f} samples/s" if samples and pace.step_seconds else ""
    return f"{step_time(pace)} over {count(pace.steps, 'steady step')}{rate}"


def notes(diagnosis: Diagnosis) -> list[str]:
    """What qualifies the answer."""
    long_phases = [
        f"The {each.phase} took {duration(each.seconds)}, "
        f"{percent(each.lines[0].share)} of it at {each.lines[0].label}."
        for each in diagnosis.outside_loop
        if each.seconds >= max(_LONG_PHASE_SECONDS, diagnosis.seconds / 10)
    ]
    ignored = [f"Ignored: {', '.join(f'`{name}`' for name in diagnosis.ignored)}."] if diagnosis.ignored else []
    unjudged = diagnosis.unjudged[diagnosis.headline_quotes == "unjudged" :]
    return unjudged + diagnosis.notes + long_phases + ignored


def crash_title(crash: Crash) -> str:
    return f"{'The script' if crash.rank is None else f'Rank {crash.rank}'} {how_it_ended(crash)}"


def speedup(factor: float) -> str:
    return f"{factor:.2f}x" if abs(factor - 1) < 0.2 else f"{factor:.1f}x"


def gain(finding: Finding, virtual: bool) -> str:
    """What the finding costs and what its fix should bring; empty where neither is known."""
    sentences = []
    if finding.share is not None:
        real_gpus = 0 if virtual else len(finding.devices)
        whose = {0: "the training", 1: "this GPU's"}.get(real_gpus, "these GPUs'")
        sentences.append(f"Costs {percent(finding.share)} of {whose} time.")
    if finding.speedup is not None:
        how = "could run at most" if finding.speedup_is_ceiling else "should run about"
        what = "training with its evaluation" if finding.in_evaluation else "steps"
        sentences.append(f"Estimate: once fixed, {what} {how} {speedup(finding.speedup)} as fast.")
    return " ".join(sentences)


def consequences(finding: Finding) -> list[str]:
    labels = {"explains the crash": finding.explains_crash, "corrupts training": finding.corrupts_training}
    return [label for label, applies in labels.items() if applies]


def ranks_worth_showing(diagnosis: Diagnosis) -> list[RankRow]:
    """For the short formats: nothing if every rank finished with no wait worth a line."""
    eventful = any(row.state != "finished" or (row.waiting_share or 0) >= 0.05 for row in diagnosis.ranks)
    return diagnosis.ranks if eventful else []


def steps(row: RankRow) -> str:
    return "unknown" if row.steps is None else f"{row.steps:,}"


def comparison_notes(comparison: Comparison) -> list[str]:
    runs = {"before": comparison.before, "after": comparison.after}
    dry = [name for name, run in runs.items() if run.virtual]
    dry_run = [f"Dry run {' and '.join(dry)}: the GPUs were virtual."] if dry else []
    return dry_run + [f"Not comparable: {reason}" for reason in comparison.not_comparable]


def achieved_speedup(comparison: Comparison) -> str:
    return NOT_MEASURED if comparison.speedup is None else speedup(comparison.speedup)


def speedup_interval(comparison: Comparison) -> str:
    if comparison.speedup_range is None:
        return ""
    low, high = comparison.speedup_range
    return f"95% interval {low:.2f}x to {high:.2f}x"


def finding_changes(comparison: Comparison) -> dict[str, list[Finding]]:
    changes = {"Fixed": comparison.fixed, "New": comparison.new, "Still there": comparison.remaining}
    changes["Not checked"] = comparison.unchecked
    return {label: findings for label, findings in changes.items() if findings}


def largest_first(shares: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(((name, share) for name, share in shares.items() if share > 0), key=lambda entry: -entry[1])
