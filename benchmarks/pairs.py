"""Step time with a tool against step time without, from many short interleaved pairs of blocks."""

import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

GPUWATCH = [sys.executable, "-m", "gpuwatch"]
BLOCK_SECONDS = 0.05
SETTLING_SECONDS = 20  # gpuwatch looks closely at first


class Worker:
    def __init__(self, connection, folder):
        self._connection, self.folder = connection, folder

    def ask(self, request):
        self._connection.send(request)
        return self._connection.recv()


@contextlib.contextmanager
def worker(workload, tool):
    script = Path(__file__).with_name("worker.py")
    with tempfile.TemporaryDirectory() as folder, Listener(("127.0.0.1", 0)) as listener:
        launchers = {
            "cli": [*GPUWATCH, "run", "--out", "run", script],
            "traceml": [Path(sys.executable).with_name("traceml"), "run", script, "--args"],
        }
        command = [*launchers.get(tool, [sys.executable, script]), workload, tool, str(listener.address[1])]
        with (
            subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
            listener.accept() as connection,
        ):
            try:
                yield Worker(connection, Path(folder))
            finally:
                connection.send("exit")


def _log_ratios(bare, tooled, steps, seconds):
    """One for each round of A B B A, in which a steady drift of the machine cancels."""
    ratios, end = [], time.monotonic() + seconds
    while time.monotonic() < end or len(ratios) < 3:
        first, second, third, fourth = (each.ask(steps) for each in (bare, tooled, tooled, bare))
        ratios.append(math.log((second + third) / (first + fourth)))
    return statistics.mean(ratios), statistics.variance(ratios) / len(ratios)


def overhead(workload, tool, seconds):
    """The bare step's seconds, then (extra share, half its 95% interval) for the first seconds and for the rest."""
    with worker(workload, "bare") as bare, worker(workload, tool) as tooled:
        step = bare.ask(3) / 3
        steps = max(round(BLOCK_SECONDS / step), 1)
        early = _log_ratios(bare, tooled, steps, SETTLING_SECONDS)
        steady = _log_ratios(bare, tooled, steps, seconds)
        # Two processes differ by a few percent with no tool at all, so the pair is also timed with the tool stopped.
        control = (0.0, 0.0)
        if tool != "traceml":  # it cannot be stopped
            tooled.ask("stop")
            control = _log_ratios(bare, tooled, steps, seconds)
    return step, *((math.expm1(mean - control[0]), 1.96 * math.sqrt(var + control[1])) for mean, var in (early, steady))
