"""Step time with a tool against step time without, from many short interleaved pairs of blocks."""

import contextlib
import math
import os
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
    def __init__(self, connections, folder):
        self._connections, self.folder = connections, folder

    def ask(self, request):
        for connection in self._connections:
            connection.send(request)
        return max(connection.recv() for connection in self._connections)


@contextlib.contextmanager
def worker(workload, tool):
    script, ranks = Path(__file__).with_name("worker.py"), 2 if workload == "ddp" else 1
    with (
        tempfile.TemporaryDirectory() as folder,
        Listener(("127.0.0.1", 0)) as listener,
        contextlib.ExitStack() as stack,
    ):
        launchers = {
            "cli": [*GPUWATCH, "run", "--out", "run", "--run-id", "benchmark", script],
            "traceml": [Path(sys.executable).with_name("traceml"), "run", script, "--args"],
        }
        command = [*launchers.get(tool, [sys.executable, script]), workload, tool, str(listener.address[1])]
        with Listener(("127.0.0.1", 0)) as unused:
            group = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.address[1])}
        for rank in range(ranks):
            environment = os.environ | (group | {"RANK": str(rank)} if ranks > 1 else {})
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, **silent))
        connections = [stack.enter_context(listener.accept()) for _ in range(ranks)]
        for connection in connections:
            stack.callback(connection.send, "exit")
        yield Worker(connections, Path(folder))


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
