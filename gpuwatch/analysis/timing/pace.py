"""The throughput of steady training. It uses totals, because a median would hide a stall that comes once an epoch."""

from collections.abc import Callable

import numpy as np

from gpuwatch.analysis.diagnosis import Pace
from gpuwatch.analysis.recorded.events import Events
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.phases import FEWEST_STEPS, Phase, Phases
from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import Loader

_BLOCKS = 8
_STUDENT_T = 2.365  # 95%, for that many blocks
_FULL_QUEUE = 0.9
_MOST_SPEEDUP = 50


def speedup_without(share: float) -> float:
    """How many times as fast a run becomes when that share of its time is removed."""
    return 1 / max(1 - share, 1 / _MOST_SPEEDUP)


def step_seconds(events: Events, phases: Phases) -> float | None:
    elapsed = phases.elapsed(Phase.STEADY, events.times)
    first = _first_steady_mark(elapsed)
    steps = events.counts[-1] - events.counts[first]
    return float((elapsed[-1] - elapsed[first]) / steps) if steps else None


def find_pace(samples: Samples, ranks: int) -> Pace | None:
    steps, phases, process = samples.phases.steps, samples.phases, samples.process
    if steps is None or not samples.long_enough:
        return None
    elapsed = phases.elapsed(Phase.STEADY, steps.times)
    first = _queue_filled(samples, steps, _first_steady_mark(elapsed))
    counts, elapsed = steps.counts[first:], elapsed[first:]
    total, seconds = int(counts[-1] - counts[0]), float(elapsed[-1] - elapsed[0])
    if not total or not seconds:
        return None
    blocks = np.diff(np.interp(np.linspace(counts[0], counts[-1], _BLOCKS + 1), counts, elapsed)) * _BLOCKS / total

    def per_step(events: Events) -> float:
        return float(np.diff(events.count_at(steps.times[[first, -1]]))[0]) / total

    forwards = max(process.events.of("forward") or process.events.of("no-grad"), key=per_step, default=None)
    rows = _samples_per_step(process, per_step, forwards)
    return Pace(
        unit=phases.unit,
        steps=total,
        seconds=seconds,
        step_seconds=seconds / total,
        step_seconds_error=_STUDENT_T * float(blocks.std(ddof=1)) / _BLOCKS**0.5 if total >= _BLOCKS else None,
        evaluation_seconds=phases.seconds(Phase.EVALUATION),
        forwards_per_step=round(per_step(forwards), 1) if forwards else None,
        rows_per_step=rows and rows * ranks,
    )


def _samples_per_step(process: Process, per_step: Callable[[Events], float], forwards: Events | None) -> int | None:
    """Taken from the batch size of the DataLoader that feeds the steps, or else from the model's input."""
    batches = max(process.events.of("batch"), key=per_step, default=None)
    if batches and per_step(batches) >= 0.5 and (size := process.facts.by_id(Loader)[batches.series.owner].batch_size):
        return size * max(round(per_step(batches)), 1)
    called = [call for call in process.calls if call.site.outermost and call.site.shape]
    call = max(called, key=lambda each: each.count, default=None)
    if call is None or not call.site.shape:
        return None
    dim = next((each.dim for each in process.wrappers.values() if each.module == call.site.module), 0)
    return call.site.shape[dim] * (max(round(per_step(forwards)), 1) if forwards else 1)


def _first_steady_mark(elapsed: np.ndarray) -> int:
    return max(int(np.searchsorted(elapsed, 0, "right")) - 1, 0)


def _queue_filled(samples: Samples, steps: Events, first: int) -> int:
    """The first step at which the GPU set the pace. Until its queue is full, the host runs ahead of it."""
    table = samples.table
    asked = samples.steady & (table["asked"] > 0)
    periods = np.diff(steps.times[first:]) / np.diff(steps.counts[first:])
    if (
        not asked.any()
        or len(periods) < 2 * FEWEST_STEPS
        or (table["empty"] != table["asked"])[asked].mean() < _FULL_QUEUE
    ):
        return first
    held = periods >= np.median(periods[len(periods) // 2 :]) / 2
    return first + int(held.argmax())
