"""Runs blocks of steps on request, under one tool. Usage: worker.py WORKLOAD TOOL PORT"""

import contextlib
import os
import sys
import time
from multiprocessing.connection import Client

import psutil
import torch
import workloads

workload, tool, port = sys.argv[1:]
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # deep stacks of tiny layers underflow, and denormals would time the CPU's microcode
model, step = getattr(workloads, workload)()
step()
around_step, ending = contextlib.nullcontext, contextlib.ExitStack()
if tool == "watch":
    import gpuwatch

    ending.enter_context(gpuwatch.watch("run"))
elif tool == "cli":
    from gpuwatch.capture import session

    ending.callback(session.current.end)
elif tool == "traceml":
    import traceml_ai

    traceml_ai.init(mode="auto")
    around_step = lambda: traceml_ai.trace_step(model)  # noqa: E731

# Cores differ in speed from moment to moment, so both workers of a pair step on the same one. Other threads stay free.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-1 - int(os.environ.get("RANK", 0))]})


def block(steps):
    # A profiler for each block, so that its events fit in memory. Starting and stopping it is not timed.
    with torch.profiler.profile() if tool == "profiler" else contextlib.nullcontext():
        start = time.perf_counter()
        for _ in range(steps):
            with around_step():
                step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start


with Client(("127.0.0.1", int(port))) as driver:
    while (request := driver.recv()) != "exit":
        if request == "stop":
            ending.close()
            tool = "bare"
        driver.send(psutil.Process().memory_info().rss if request in ("stop", "memory") else block(request))
ending.close()
