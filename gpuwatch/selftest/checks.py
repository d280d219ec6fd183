"""The checks themselves. Usage: python -m gpuwatch.selftest.checks DEVICE RESULTS_FILE"""

import contextlib
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import torch
from torch import nn

import gpuwatch
from gpuwatch.capture.core import internals
from gpuwatch.capture.nvml.sampler import NvmlSampler
from gpuwatch.capture.session import Session
from gpuwatch.selftest import Check

DUTY_CYCLES = (0.25, 0.6, 0.95)
_CYCLE_SECONDS, _DUTY_SECONDS, _MOST_POINTS = 0.11, 4.0, 10
_CAPTURES = 20
_PAIRS, _BLOCK_SECONDS, _MOST_OVERHEAD = 10, 0.3, 0.05
_folders = (Path(f"run{number}") for number in itertools.count())


@contextlib.contextmanager
def _watched() -> Iterator[Path]:
    """As watch() does, without the report."""
    run = next(_folders)
    session = Session(run, run.name, models_may_exist=False)
    NvmlSampler(session.recorder)
    try:
        yield run
    finally:
        session.end()


def _contexts() -> list[int]:
    return [index for index in range(torch.cuda.device_count()) if internals.CUDA_HAS_CONTEXT.value(index)]


def contexts_before_any_work() -> list[int]:
    torch.cuda.init()
    with _watched():
        time.sleep(0.3)
    return _contexts()


def no_context_added(before: list[int], device: int) -> Check:
    added = [*before, *(index for index in _contexts() if index != device)]
    return Check("No CUDA context added", not added, f"no: on cuda:{added[0]}" if added else "none")


def duty_cycle(wanted: float) -> Check:
    """The GPU multiplies matrices for that share of each step. CUDA's events time it, and so does the ledger."""
    rows = torch.rand(4096, 4096, device="cuda")

    def multiply(times: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(times):
            rows @ rows
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    multiply(2)
    products = max(round(wanted * _CYCLE_SECONDS * 4 / multiply(4)), 1)
    busy: list[float] = []
    ends: list[float] = []
    with _watched() as run:
        while len(ends) < 10 or ends[-1] - ends[0] < _DUTY_SECONDS:
            busy.append(multiply(products))
            time.sleep(busy[-1] * (1 - wanted) / wanted)
            gpuwatch.step()
            ends.append(time.perf_counter())
    truth = sum(busy[2:]) / (ends[-1] - ends[1])  # the ledger leaves the first two steps out
    diagnosis = gpuwatch.load(run).diagnosis
    name = f"Busy share at {wanted:.0%}"
    measured = next((gpu.busy_share for gpu in diagnosis.devices if gpu.state == "working"), None)
    if measured is None or diagnosis.unjudged:
        return Check(name, False, " ".join(["not measured.", *diagnosis.unjudged, *diagnosis.not_measured]))
    error = 100 * (measured - truth)
    result = f"{measured:.1%} by gpuwatch, {truth:.1%} by CUDA events: {error:+.1f} points"
    return Check(name, abs(error) <= _MOST_POINTS, result)


def graph_capture() -> Check:
    """Each capture lasts long enough for several of gpuwatch's samples to fall inside it."""
    name, total = "CUDA graph capture", torch.zeros(8, device="cuda")
    with _watched():
        for number in range(_CAPTURES):
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph):
                    total += 1
                    time.sleep(0.04)
                graph.replay()
                torch.cuda.synchronize()
            except RuntimeError as error:
                return Check(name, False, f"capture {number + 1} failed: {str(error).splitlines()[0]}")
    return Check(name, True, f"{_CAPTURES} of {_CAPTURES} captures survived")


def overhead() -> Check:
    """On a model of tiny layers, where any cost shows. A short run has gpuwatch's highest sampling rate throughout."""
    model = nn.Sequential(*(layer for _ in range(100) for layer in (nn.Linear(16, 16), nn.GELU()))).cuda()
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=1e-6), torch.rand(8, 16, device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()

    ratios = []
    for _ in range(_PAIRS):
        before = _median_seconds(step)
        with _watched():
            for _ in range(20):  # the first 3,000 module calls are all observed, once in a run
                step()
            watched = _median_seconds(step)
        ratios.append(watched / before - 1)
    mean, noise = statistics.mean(ratios), 2.26 * statistics.stdev(ratios) / math.sqrt(_PAIRS)
    result = f"{mean:+.1%} +/- {noise:.1%} on a launch-bound step of {before * 1000:.1f} ms"
    return Check("Overhead", mean - noise <= _MOST_OVERHEAD, result)


def _median_seconds(step: Callable[[], None]) -> float:
    times = [time.perf_counter()]
    while len(times) < 4 or times[-1] - times[0] < _BLOCK_SECONDS:
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(times))


def all_checks(device: int) -> Iterator[Check]:
    before = contexts_before_any_work()
    torch.cuda.set_device(device)
    yield from map(duty_cycle, DUTY_CYCLES)
    yield graph_capture()
    yield no_context_added(before, device)
    yield overhead()


if __name__ == "__main__":
    for check in all_checks(int(sys.argv[1])):
        with open(sys.argv[2], "ab") as results:
            results.write(msgspec.json.encode(check) + b"\n")
