"""Finds a process's steps, and separates its steady training from start-up, evaluation and the wind-down."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from gpuwatch.analysis import causes
from gpuwatch.analysis.diagnosis import Span
from gpuwatch.analysis.recorded.events import Events
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.recording.facts import Compile
from gpuwatch.recording.format import STACK_SAMPLES

WARM_UP_STEPS = 2
FEWEST_STEPS = 5
_SETTLED_RECOMPILES, _SETTLING_SHARE, _RECOMPILE_LIMIT = 2, 0.2, 7
_UNITS = {
    "marked": "marked step",
    "step": "optimizer step",
    "forward": "forward pass",
    "no-grad": "forward pass",
    "replay": "graph replay",
}


class Phase(IntEnum):
    START_UP = 0
    STEADY = 1
    EVALUATION = 2
    WIND_DOWN = 3
    HUNG = 4
    EARLIER = 5


_LOOP_PHASES = (Phase.STEADY, Phase.EVALUATION)
PHASE_NAMES = {
    Phase.START_UP: causes.START_UP,
    Phase.EVALUATION: causes.EVALUATION,
    Phase.WIND_DOWN: causes.WIND_DOWN,
    Phase.HUNG: causes.HANG,
    Phase.EARLIER: causes.EARLIER,
}


@dataclass(eq=False)
class Phases:
    steps: Events | None
    edges: np.ndarray  # from the start of the job to its end
    kinds: np.ndarray  # the Phase between each two edges

    @property
    def unit(self) -> str:
        return _UNITS.get(self.steps.series.kind, "batch") if self.steps else ""

    def at(self, times: np.ndarray) -> np.ndarray:
        return self.kinds[np.clip(np.searchsorted(self.edges, times) - 1, 0, len(self.kinds) - 1)]

    def in_loop(self, times: np.ndarray) -> np.ndarray:
        return np.isin(self.at(times), _LOOP_PHASES)

    def elapsed(self, phase: Phase, until: np.ndarray | float) -> np.ndarray:
        """The seconds spent in a phase up to each time."""
        return np.interp(until, self.edges, np.cumsum([0, *np.diff(self.edges) * (self.kinds == phase)]))

    def between(self, phase: Phase, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.elapsed(phase, ends) - self.elapsed(phase, starts)

    def seconds(self, phase: Phase) -> float:
        return float(np.diff(self.edges)[self.kinds == phase].sum())

    def spans(self, phase: Phase) -> list[Span]:
        return [(float(self.edges[i]), float(self.edges[i + 1])) for i in np.flatnonzero(self.kinds == phase)]


def find_phases(process: Process, job_seconds: float, hung_since: float | None = None) -> Phases:
    steps = _steps(process)
    start, end = _loop_span(process, steps) or (job_seconds, job_seconds)
    if not process.has_ended or process.raised:
        end = max(end, _latest_stall(process, steps, end))
    layers: list[tuple[Phase, list[Span]]] = [
        (Phase.STEADY, [(start, end)]),
        (Phase.WIND_DOWN, [(end, job_seconds)]),
        (Phase.EVALUATION, _evaluations(process, steps, start)),
        (Phase.START_UP, _one_time_costs(process, steps) + _between_cells(process)),
        (Phase.HUNG, [] if hung_since is None else [(hung_since, job_seconds)]),
        (Phase.EARLIER, [(0, process.since)]),
    ]
    times = [time for _, spans in layers for span in spans for time in span]
    edges = np.unique(np.clip([0, job_seconds, *times], 0, job_seconds))
    kinds = np.full(len(edges) - 1, Phase.START_UP, np.int8)
    for phase, spans in layers:
        for first, last in np.searchsorted(edges, np.clip(spans, 0, job_seconds)).reshape(-1, 2):
            kinds[first:last] = phase
    changes = np.flatnonzero(np.diff(kinds, prepend=-1))
    return Phases(steps, edges[[*changes, -1]], kinds[changes])


def _steps(process: Process) -> Events | None:
    """The events that count as steps: the user's marks, or else an optimizer's steps, a model's calls, or batches."""
    choices = [process.events.of(kind) for kind in ("marked", "step", "forward", "no-grad", "batch")]
    ranked = [sorted(choice, key=lambda events: -events.total) for choice in choices if choice]
    enough = next((choice for choice in ranked if sum(e.total for e in choice) >= FEWEST_STEPS), None)
    # A step in a CUDA graph runs in Python only during warm-up and capture. After that, each replay is a step.
    for replays in process.events.of("replay"):
        if not ranked or replays.count_at(ranked[0][0].times[-1]) < replays.total / 2:
            return replays
    if not ranked:
        return None
    # A few optimizer steps of many accumulated batches are still the steps.
    best, *others = enough if enough and ranked[0][0].total <= WARM_UP_STEPS else ranked[0]
    # Optimizers that alternate share the same steps. One that takes over in a later stage adds new steps.
    stages = [best]
    for other in others:
        if all(other.times[-1] < stage.times[0] or other.times[0] > stage.times[-1] for stage in stages):
            stages.append(other)
    stages.sort(key=lambda stage: stage.times[0])
    before = np.cumsum([0, *(stage.total for stage in stages)])
    counts = np.concatenate([stage.counts + offset for stage, offset in zip(stages, before, strict=False)])
    return Events(best.series, np.concatenate([stage.times for stage in stages]), counts)


def _loop_span(process: Process, steps: Events | None) -> Span | None:
    if steps and steps.total > WARM_UP_STEPS:
        return float(np.interp(WARM_UP_STEPS, steps.counts, steps.times)), float(steps.times[-1])
    # Nothing marks steps: take the line that keeps coming back or keeps a GPU busy.
    samples = process.tables[STACK_SAMPLES]
    stacks, rows = np.unique(samples["stack"], return_inverse=True)
    frames = [process.stacks.user_frame(stack) for stack in stacks.tolist()]
    numbers = {place: n + 1 for n, place in enumerate(dict.fromkeys(f.place for f in frames if f))}
    lines = np.array([numbers[f.place] if f else 0 for f in frames], int)[rows]
    busy = samples["asked"] != samples["empty"]
    if not busy.any():
        return None
    for weights in (np.diff(lines, prepend=0) != 0, busy):
        scores = np.bincount(lines, weights * (lines > 0))
        times = samples["time"][lines == scores.argmax()]
        if (
            scores.max() >= 2 * FEWEST_STEPS
            and busy[(samples["time"] > times[0]) & (samples["time"] < times[-1])].any()
        ):
            # A loop that has stopped on that very line is no longer running.
            return float(times[0]), float(min(times[-1], samples["time"][busy][-1]))
    return None


def _latest_stall(process: Process, steps: Events | None, last_step: float) -> float:
    """A loop that was cut off was still running up to the cut, unless its last step was unusually long ago."""
    if steps is None or len(steps.times) < 2:
        return last_step
    return process.end if process.end - last_step <= steps.longest_gap else last_step


def _evaluations(process: Process, steps: Events | None, start: float) -> list[Span]:
    """Spans of calls without gradients between two steps. Calls in most steps, as in a rollout, are training."""
    if steps is None or steps.series.kind in ("no-grad", "batch"):
        return []
    spans = []
    bounds = np.concatenate([[start], steps.times, [process.end]])
    for passes in process.events.of("no-grad"):
        gaps, firsts = np.unique(np.searchsorted(steps.times, passes.times), return_index=True)
        lasts = np.append(firsts[1:], len(passes.times)) - 1
        steps_in_gap = np.diff(steps.counts, prepend=steps.counts[0] - 1, append=steps.total + 1)[gaps]
        every_step = steps_in_gap.sum() > steps.in_view / 2 and (
            steps.in_view >= FEWEST_STEPS or passes.in_view < 4 * steps.in_view
        )
        for gap, first, last in () if every_step else zip(gaps, firsts, lasts, strict=True):
            calls = passes.counts[last] - passes.counts[first]
            begin, end = passes.times[first], passes.times[last]
            # Marks are at the start of a call. A single call's end is unknown, so it takes the rest of its step.
            period = (end - begin) / calls if calls else np.inf
            if gap and (calls or gap < len(steps.times)):
                spans.append((max(begin - period, bounds[gap]) if calls else begin, min(end + period, bounds[gap + 1])))
    return spans


def _one_time_costs(process: Process, steps: Events | None) -> list[Span]:
    """What is slow only once, at any time: a loader's first batch, a first compilation, or a few early recompiles."""
    spans = []
    batches = {events.series.owner: events for events in process.events.of("batch")}
    for epochs in process.events.of("epoch"):
        if epochs.series.owner in batches and epochs.counts[0] == 1:
            spans.append((epochs.times[0], batches[epochs.series.owner].times[0]))
    lasting = set(map(id, lasting_recompiles(process, steps)))
    return spans + [
        (process.at(c.start), process.at(c.end)) for c in process.facts.all(Compile) if id(c) not in lasting
    ]


def _between_cells(process: Process) -> list[Span]:
    """A notebook that waits for its user is not training."""
    if not process.info.notebook:
        return []
    samples = process.tables[STACK_SAMPLES]
    outside = [stack for stack in np.unique(samples["stack"]).tolist() if process.stacks.user_frame(stack) is None]
    changes = np.flatnonzero(np.diff(np.isin(samples["stack"], outside), prepend=False, append=False)).reshape(-1, 2)
    return [(samples["time"][max(first - 1, 0)], samples["time"][last - 1]) for first, last in changes]


def lasting_recompiles(process: Process, steps: Events | None) -> list[Compile]:
    """Compilations and recordings of CUDA graphs that go on after the warm-up."""
    compiles = process.facts.all(Compile)
    kinds = [each for each in compiles if each.reason], [each for each in compiles if each.cuda_graph]
    return [each for again in kinds for each in _unless_they_settle(process, steps, again)]


def _unless_they_settle(process: Process, steps: Events | None, recompiles: list[Compile]) -> list[Compile]:
    if steps is None or not recompiles:
        return []
    reached = steps.count_at(np.array([process.at(each.start) for each in recompiles]))
    # One new shape may recompile several functions at once.
    occasions = len(set(reached[reached >= WARM_UP_STEPS].astype(int).tolist()))
    early = reached.max() <= _SETTLING_SHARE * steps.total and occasions < _RECOMPILE_LIMIT - WARM_UP_STEPS
    return [] if occasions <= _SETTLED_RECOMPILES or early else recompiles
