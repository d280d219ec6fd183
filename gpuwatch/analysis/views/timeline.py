"""Reduces readings to at most 1,000 bins. Each bin keeps its lowest reading, so that short stalls stay visible."""

import numpy as np

from gpuwatch.analysis.diagnosis import Timeline, Track
from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.timing.earlier import EarlierTime
from gpuwatch.analysis.timing.ledger import Ledger
from gpuwatch.analysis.timing.phases import PHASE_NAMES
from gpuwatch.recording.contents import Table

_MOST_BINS, _SHORTEST_BIN = 1000, 0.25
_MOST_PHASES, _MOST_STALLS, _SHORTEST_STALL = 300, 20, 0.25


def bin_edges(seconds: float) -> np.ndarray:
    return np.linspace(0, seconds, int(np.clip(seconds / _SHORTEST_BIN, 1, _MOST_BINS)) + 1)


def timeline(run: MeasuredRun, edges: np.ndarray) -> Timeline:
    phases = run.lead and run.samples[run.lead].phases
    spans = []
    if phases and len(phases.kinds) > 1:  # a run with no loop has no phases to tell apart
        spans = [(*span, name) for phase, name in PHASE_NAMES.items() for span in phases.spans(phase)]
    longest = sorted(spans, key=lambda span: span[0] - span[1])[:_MOST_PHASES]
    return Timeline(times=np.round((edges[:-1] + edges[1:]) / 2, 3).tolist(), phases=sorted(longest))


def track(gpus: list[Gpu], ledger: Ledger | None, idle: dict[str, np.ndarray], edges: np.ndarray) -> Track:
    """Readings are of the whole group; idle causes are its typical member's."""
    result, nothing = Track(), np.full(len(edges) - 1, np.nan)
    covered, busy = np.sum([gpu.busy_between(edges) for gpu in gpus], axis=0)
    if covered.any():
        mean = np.divide(100 * busy, covered, out=nothing.copy(), where=covered > 0)
        lows = [100 * _reduce(np.fmin, *gpu.utilization, edges) for gpu in gpus]
        result.utilization, result.utilization_low = _values(mean), _values(np.fmin.reduce([mean, *lows]))
    memory = np.fmax.reduce([nothing, *(_memory(gpu, edges) for gpu in gpus)])
    if np.isfinite(memory).any():
        # Memory stays as it was between two readings.
        known = np.isfinite(memory)
        result.memory = _values(memory[np.maximum.accumulate(np.where(known, np.arange(len(memory)), 0))])
    typical = gpus[0]
    if any(process.calls for process in typical.seen_by):
        result.module_calls = _module_calls(typical, edges)
    if ledger:
        for cause, seconds in idle.items():
            shares = ledger.samples.sum_between(seconds, edges[:-1], edges[1:]) / np.diff(edges)
            result.idle[cause] = np.round(shares, 3).tolist()
        result.stalls = _stalls(ledger, idle)
    return result


def add_earlier(result: Track, gpus: list[Gpu], edges: np.ndarray, earlier: EarlierTime, since: float) -> None:
    """Fills the bins before the part that was judged from the summary, which has a row for every five minutes."""
    edges = edges[: np.count_nonzero(edges[:-1] + edges[1:] < 2 * since) + 1]
    use = [each for gpu in gpus if len((each := earlier.use[gpu])["end"]) and len(edges) > 1]
    if use and result.utilization and result.utilization_low and result.memory:
        lanes = np.array([_spread(each, edges) for each in use])
        bins = slice(len(edges) - 1)
        result.utilization[bins] = _values(lanes[:, 0].mean(axis=0))
        result.utilization_low[bins] = _values(lanes[:, 1].min(axis=0))
        result.memory[bins] = _values(lanes[:, 2].max(axis=0))
    result.module_calls = None  # they are known only as totals
    stalls = [stall[:3] for stall in earlier.stalls[gpus[0]]]
    result.stalls = sorted(sorted([*stalls, *result.stalls], key=lambda each: each[0] - each[1])[:_MOST_STALLS])


def _spread(use: Table, edges: np.ndarray) -> list[np.ndarray]:
    """For each bin: the mean and the lowest utilization, and the most memory, of the rows that overlap it."""
    firsts = np.searchsorted(use["end"], edges[:-1]).clip(0, len(use["end"]) - 1)
    lasts = np.maximum(np.searchsorted(use["start"], edges[1:]), firsts + 1)

    def over_rows(pick: np.ufunc, column: str) -> np.ndarray:
        return pick.reduceat(np.append(use[column].astype(float), 0), np.column_stack([firsts, lasts]).ravel())[::2]

    return [over_rows(np.add, "mean") / (lasts - firsts), over_rows(np.fmin, "lowest"), over_rows(np.fmax, "memory")]


def _module_calls(gpu: Gpu, edges: np.ndarray) -> list[int]:
    calls = np.zeros(len(edges) - 1)
    for process in gpu.processes:
        table = process.tables["calls"]
        sites = [site.id for site in process.calls.sites.values() if site.device == gpu.seen_by[process]]
        here = np.isin(table["site"], sites)
        calls += np.histogram(table["time"][here].clip(0, edges[-1]), edges, weights=table["count"][here])[0]
    return calls.astype(int).tolist()


def _memory(gpu: Gpu, edges: np.ndarray) -> np.ndarray:
    if gpu.readings:
        return _reduce(np.fmax, gpu.readings["time"], gpu.readings["memory"], edges)
    tables = [(p.tables["tensors"], p.tables["tensors"]["device"] == index) for p, index in gpu.seen_by.items()]
    parts = [_reduce(np.fmax, table["time"][rows], table["allocated"][rows], edges) for table, rows in tables]
    return np.fmax.reduce([np.full(len(edges) - 1, np.nan), *parts])


def _reduce(pick: np.ufunc, times: np.ndarray, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    result = np.full(len(edges) - 1, np.nan)
    bins = np.clip(np.searchsorted(edges, times) - 1, 0, len(result) - 1)
    if len(bins):
        firsts = np.flatnonzero(np.diff(bins, prepend=-1))
        result[bins[firsts]] = pick.reduceat(values.astype(np.float64), firsts)
    return result


def _values(values: np.ndarray) -> list[float | None]:
    return [
        None if np.isnan(value) else value for value in np.round(values, 1 if np.nanmax(values) > 10 else 4).tolist()
    ]


def _stalls(ledger: Ledger, idle: dict[str, np.ndarray]) -> list[tuple[float, float, str]]:
    samples = ledger.samples
    stalled = sum(idle.values(), np.zeros_like(samples.seconds)) > samples.seconds / 2
    starts, ends = np.flatnonzero(np.diff(stalled.astype(np.int8), prepend=0, append=0)).reshape(-1, 2).T
    lengths = samples.edges[ends] - samples.edges[starts]
    return sorted(
        (
            float(samples.edges[starts[n]]),
            float(samples.edges[ends[n]]),
            max(idle, key=lambda c: idle[c][starts[n] : ends[n]].sum()),
        )
        for n in np.argsort(-lengths)[:_MOST_STALLS]
        if lengths[n] >= _SHORTEST_STALL
    )
