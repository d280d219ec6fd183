"""Steady throughput, from totals: a median would hide a stall that comes once an epoch."""

from __future__ import annotations

import numpy as np

from gpuwatch.analysis.model import Pace
from gpuwatch.analysis.phases import FEWEST_STEPS, Phase, Phases
from gpuwatch.analysis.program import Events
from gpuwatch.analysis.samples import Samples
from gpuwatch.recording.facts import Loader

_BLOCKS = 8
_STUDENT_T = 2.365  # 95%, for that many blocks
_FULL_QUEUE = 0.9


def step_seconds(events: Events, phases: Phases) -> float | None:
    elapsed = phases.elapsed(Phase.STEADY, events.times)
    first = max(int(np.searchsorted(elapsed, 0, "right")) - 1, 0)
    steps = events.counts[-1] - events.counts[first]
    return float((elapsed[-1] - elapsed[first]) / steps) if steps else None


def find_pace(samples: Samples, ranks: int) -> Pace | None:
    steps, phases, program = samples.phases.steps, samples.phases, samples.program
    if steps is None or not samples.long_enough:
        return None
    elapsed = phases.elapsed(Phase.STEADY, steps.times)
    first = max(int(np.searchsorted(elapsed, 0, "right")) - 1, 0)
    first = max(first, _queue_filled(samples, steps, first))
    counts, elapsed = steps.counts[first:], elapsed[first:]
    total, seconds = int(counts[-1] - counts[0]), float(elapsed[-1] - elapsed[0])
    if not total or not seconds:
        return None
    blocks = np.diff(np.interp(np.linspace(counts[0], counts[-1], _BLOCKS + 1), counts, elapsed)) * _BLOCKS / total

    def per_step(events: Events) -> float:
        return float(np.diff(events.count_at(steps.times[[first, -1]]))[0]) / total

    forwards = max(program.events_of("forward") or program.events_of("no-grad"), key=per_step, default=None)
    loaders, rows = program.log.by_id(Loader), None
    batches = max(program.events_of("batch"), key=per_step, default=None)
    if batches and per_step(batches) >= 0.5 and (size := loaders[batches.series.owner].batch_size):
        rows = size * max(round(per_step(batches)), 1)
    elif called := [call for call in program.calls if call.site.outermost and call.site.shape]:
        call = max(called, key=lambda each: each.count)
        wrapper = next((each for each in program.wrappers.values() if each.module == call.site.module), None)
        rows = (call.site.shape or [1])[wrapper.dim if wrapper else 0] * max(
            round(per_step(forwards)) if forwards else 1, 1
        )
    return Pace(
        unit=phases.unit,
        steps=total,
        seconds=seconds,
        step_seconds=seconds / total,
        step_seconds_error=_STUDENT_T * float(blocks.std(ddof=1)) / _BLOCKS**0.5 if total >= _BLOCKS else None,
        forwards_per_step=round(per_step(forwards), 1) if forwards else None,
        rows_per_step=rows and rows * ranks,
    )


def _queue_filled(samples: Samples, steps: Events, first: int) -> int:
    """The mark from which the host was held to the GPU's pace. Before it, marks come as fast as the host can launch."""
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
