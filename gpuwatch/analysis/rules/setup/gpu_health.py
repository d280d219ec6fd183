"""What NVML alone can show about a GPU."""

import numpy as np

from gpuwatch.analysis import words
from gpuwatch.analysis.rules import Family, Finding, Findings, Gpu, MeasuredRun, Rule, thresholds, titles
from gpuwatch.analysis.rules.helpers import crashed_with, heaviest, ids
from gpuwatch.analysis.timing.pace import speedup_without
from gpuwatch.analysis.timing.phases import Phase
from gpuwatch.recording import sources
from gpuwatch.recording.format import UNKNOWN_REASONS

_LOADED_PERCENT = 50
_ALSO_LOOK_UNDERFILLED = ("straggler", "communication-bound", "launch-bound", "hang", "other-process")
_SLOWDOWNS = {
    0x20: "thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "a power brake",
    0x8: "hardware slowdown",
}


def _steady_readings(run: MeasuredRun, gpu: Gpu) -> dict[str, np.ndarray]:
    samples = run.samples[gpu.processes[0]] if gpu.processes else None
    if not samples or not samples.long_enough or not gpu.readings:
        return {}
    steady = samples.phases.at(gpu.readings["time"]) == Phase.STEADY
    return {name: values[steady].astype(np.float64) for name, values in gpu.readings.items()}


def _under_load(readings: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Which readings were taken under load, and which of those the driver had slowed down."""
    reasons = readings["reasons"].astype(int)
    loaded = (readings["percent"] >= _LOADED_PERCENT) & (reasons != UNKNOWN_REASONS) & np.isfinite(readings["clock"])
    return loaded, loaded & (reasons & sum(_SLOWDOWNS) > 0)


def _normal_clock(run: MeasuredRun, gpu: Gpu) -> tuple[float, str] | None:
    """Measured under load, on this GPU or another of the same model. A GeForce never reaches its maximum clock."""
    alike = [each for each in run.inventory.gpus if each.name == gpu.name and each.readings]
    for each in sorted(alike, key=lambda each: each is not gpu):
        loaded, slowed = _under_load(each.readings)
        if (loaded & ~slowed).any():
            where = "at other times" if each is gpu else f"on {each.title}"
            return float(np.median(each.readings["clock"][loaded & ~slowed].astype(float))), where
    return None


@Rule("throttled", Family.SETUP)
def throttled(run: MeasuredRun) -> Findings:
    """Cause: thermal or hardware slowdown.
    Proof: the driver reports that reason under load, and the lower clock costs at least 5%. The normal clock is the one
    measured at other times, or on another GPU of the same model. Without either, the clock must be under 65% of the
    maximum, and no cost is given. Reaching the power cap is not reported.
    Fix: check the cooling and the power supply.
    """
    losses: dict[Gpu, float | None] = {}
    facts = []
    for gpu in run.inventory.gpus:
        if not (readings := _steady_readings(run, gpu)):
            continue
        loaded, slowed = _under_load(readings)
        if slowed.sum() < thresholds.FEWEST_READINGS:
            continue
        low, normal = float(readings["clock"][slowed].mean()), _normal_clock(run, gpu)
        if normal and (loss := float((1 - low / normal[0]) * slowed.mean())) >= thresholds.CLOCK_LOSS:
            losses[gpu], against = loss, f"{normal[0]:,.0f} MHz {normal[1]}"
        elif not normal and gpu.max_clock and low < thresholds.FAR_BELOW_TOP_CLOCK * gpu.max_clock:
            losses[gpu], against = None, f"a top clock of {gpu.max_clock:,} MHz"
        else:
            continue
        reasons = readings["reasons"][slowed].astype(int)
        why = words.listing(name for flag, name in _SLOWDOWNS.items() if (reasons & flag).any())
        facts.append(
            f"{gpu.title} reported {why} in {words.percent(slowed.sum() / loaded.sum())} of its readings under "
            f"load, at {low:,.0f} MHz against {against}."
        )
    if losses:
        worst = max(filter(None, losses.values()), default=None)
        how_much = f", by {words.percent(worst)} of the clock rate" if worst else " for the whole run"
        yield Finding(
            severity="warning",
            devices=ids(losses),
            title=f"The driver slowed {titles(losses)} down under load{how_much}.",
            evidence=facts[:6],
            fix="Check the cooling and the power supply; `nvidia-smi -q -d TEMPERATURE,PERFORMANCE` shows the limits.",
            measurements={"slowed_gpus": len(losses)},
            location=None,
            share=worst,
            speedup=worst and round(speedup_without(worst), 2),
        )


@Rule("underfilled", Family.SETUP, gives_way_to=_ALSO_LOOK_UNDERFILLED)
def underfilled(run: MeasuredRun) -> Findings:
    """Cause: the kernels are too small to fill the GPU.
    Proof: utilization is at least 85%, but under 25% of the multiprocessors are active. This needs Hopper or later.
    Fix: use a larger batch.
    """
    low = {}
    for gpu in run.inventory.gpus:
        readings = _steady_readings(run, gpu)
        known = np.isfinite(readings["sm_activity"] + readings["percent"]) if readings else np.zeros(0, bool)
        if known.sum() >= thresholds.FEWEST_READINGS:
            busy, active = (float(readings[name][known].mean()) for name in ("percent", "sm_activity"))
            if busy >= thresholds.HIGH_UTILIZATION_PERCENT and 0 < active < thresholds.LOW_SM_PERCENT:
                low[gpu] = busy, active
    if low:
        gpu, (busy, active) = min(low.items(), key=lambda pair: pair[1][1])
        process = gpu.processes[0]
        call = heaviest(process.calls)
        batch = f" The model's input has shape {words.shape(call.site.shape)}." if call and call.site.shape else ""
        yield Finding(
            severity="warning",
            devices=ids(low),
            title=f"{gpu.title} reads {busy:.0f}% busy, but only {active:.0f}% of its multiprocessors are active.",
            evidence=[f"Utilization says only that some kernel ran. These are too small to fill the GPU.{batch}"],
            fix="Give each kernel more to do: a larger batch, or `torch.compile` to fuse small operations.",
            measurements={"utilization_percent": busy, "sm_activity_percent": active},
            location=process.stacks.locate(call.site.stack) if call else None,
        )


@Rule("other-process", Family.SETUP, title_names_gpus=True, explains_unused_gpus=True, needs=(sources.DEVICES,))
def other_process(run: MeasuredRun) -> Findings:
    """Cause: another program holds a GPU of this run.
    Proof: NVML lists more compute processes than this run has contexts there. It is `info` unless that program was seen
    to work, or the run ran out of memory. Work is taken from the driver's utilization for each process. If the driver
    has none, it is taken from the GPU's utilization just before or after this run. The MPS server does not count, and a
    desktop program counts only if it uses the GPU.
    Fix: stop it, or choose other GPUs.
    """
    shared = [gpu for gpu in run.inventory.gpus if gpu.others and not gpu.hidden]
    if not shared:
        return
    contended = {gpu: gpu.others_work for gpu in shared if gpu.processes and gpu.others_work}
    measured = [work.share for work in contended.values() if work.when == "during"]
    crashed = crashed_with(run, "out of memory", "busy or unavailable") and any(
        gpu.context_of(process) for gpu in shared for process in gpu.seen_by
    )
    yield Finding(
        severity="critical" if crashed else "warning" if contended else "info",
        devices=ids(contended or shared),
        title=f"Another program {'is using' if contended else 'holds'} {titles(contended or shared)}.",
        evidence=[_who_holds(gpu) for gpu in shared[:6]],
        fix="Find it with `nvidia-smi`. "
        "Stop it if it is a leftover of yours, or choose free GPUs with `CUDA_VISIBLE_DEVICES`.",
        measurements={"held_bytes": sum(other.memory or 0 for gpu in shared for other in gpu.others)},
        location=None,
        share=max(measured, default=None),
        explains_crash=crashed,
    )


def _who_holds(gpu: Gpu) -> str:
    pids = words.listing(str(other.pid) for other in gpu.others)
    memory = sum(other.memory or 0 for other in gpu.others)
    held = f"{words.size(memory)} of {gpu.title}" if memory else gpu.title
    when = {"during": "during this run", "before": "just before this run", "after": "just after this run"}
    work = gpu.others_work
    busy = f", and kept it {words.percent(work.share)} busy {when[work.when]}" if work else ""
    return f"PID {pids}, which is not part of this run, held {held}{busy}."
