"""Writes the raw readings of tests/traces as recordings. It never reads a trace's `summary`."""

import gzip
import json
import math
from pathlib import Path

from gpuwatch.recording import facts
from gpuwatch.recording.format import STACK_SAMPLES
from gpuwatch.recording.writer import Writer
from support.cases import CASES

TRACES = Path(__file__).parents[1] / "traces"
NAMES = sorted(path.name.removesuffix(".json.gz") for path in TRACES.glob("*.json.gz"))
FAULTY = [name for name in NAMES if f"{name}.fixed" in NAMES]
HEALTHY = [name for name in NAMES if name not in FAULTY]
START = 1_700_000_000.0
LONGEST_SLEEP = 0.015  # the traces' sampler slept 5 to 15 ms, and they do not say which

# What the traces lack and capture records, from the cases' scripts: workers, then batches in an epoch.
LOADERS = {
    "slow_dataset": ("Decoded", 0, False, 90),
    "slow_dataset.fixed": ("Decoded", 8, False, 90),
    "workers_restart_each_epoch": ("Tensor", 2, False, 12),
    "workers_restart_each_epoch.fixed": ("Tensor", 2, True, 12),
}


def read_trace(name):
    return json.loads(gzip.decompress((TRACES / f"{name}.json.gz").read_bytes()))


def replay(name, run, *more_facts):
    trace = {key: value for key, value in read_trace(name).items() if key != "summary"}
    script = f"{name.removesuffix('.fixed')}.py"
    source = (CASES / script).read_text()
    lines, recorded, nodes = source.splitlines(), [facts.Source(path=script, text=source)], []

    def add_stack(stack):
        node = facts.NONE
        for file, line, function in stack:
            own = file == script
            code = lines[line - 1].strip() if own else ""
            recorded.append(facts.Frame(file=file, line=line, function=function, user=own, code=code, whole_line=True))
            nodes.append((node, len(nodes)))
            node = len(nodes) - 1
        return node

    def stack_at(text):
        return add_stack([(script, next(n for n, line in enumerate(lines, 1) if text in line), "<module>")])

    stacks, samples, previous = [add_stack(stack) for stack in trace["stacks"]], [], 0.0
    for time, empty, stack in trace["probes"]:
        samples.append((START + time, max(time - previous - LONGEST_SLEEP, 0), stacks[stack], facts.NONE, 1, empty, 0))
        previous = time
    steps = trace["steps"]
    marks = [(START + time, 0, count) for count, time in enumerate(steps, 1)]
    if steps:
        recorded.append(facts.Series(id=0, kind="step", label="SGD", stack=stack_at("optimizer.step"), devices=[0]))
    if name in LOADERS:
        dataset, workers, persistent, per_epoch = LOADERS[name]
        settings = {"dataset": dataset, "workers": workers, "persistent": persistent, "batch_size": 64}
        recorded.append(facts.Loader(id=0, stack=stack_at("DataLoader("), loop_stack=stack_at("in loader"), **settings))
        recorded += [facts.Series(id=n, kind=k, label=dataset, owner=0) for n, k in ((1, "epoch"), (2, "batch"))]
        # A batch arrives just before its step's launches, and an epoch begins just after the step before it.
        marks += [(START + time - 0.002, 2, count) for count, time in enumerate(steps, 1)]
        epochs = [steps[0] - 0.01, *steps[per_epoch - 1 : -1 : per_epoch]]
        marks += [(START + time + 0.001, 1, count) for count, time in enumerate(epochs, 1)]
    recorded += [
        facts.Torch(version=trace["torch"], cuda="13.0"),
        facts.NvmlDevice(id=0, uuid="GPU-0", name=trace["gpu"], memory=80 << 30),
        facts.CudaDevice(id=0, uuid="GPU-0", name=trace["gpu"], memory=80 << 30),
        facts.CudaContext(time=START, device=0, stack=facts.NONE),
        facts.Ended(time=START + previous),
    ]
    rows = {
        "nodes": nodes,
        STACK_SAMPLES: samples,
        "marks": marks,
        "utilization": [(START + time, 0, percent) for time, percent in trace["nvml_driver_samples"] if time >= 0],
        "readings": [(START + time, 0, *values, math.nan) for time, *values in trace["nvml"]],
    }
    command = ["python", script]
    process = facts.ProcessInfo(
        run_id=name, role="script", host="h100", pid=1, started=START, cores=16, command=command
    )
    writer = Writer(run, process)
    writer.write(START + previous, [*recorded, *more_facts], rows)
    writer.close()
    return run
