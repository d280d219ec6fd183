"""Builds a recording in memory, with no process and no clock. All its times are exact in binary."""

from collections import Counter, defaultdict

import numpy as np

from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.recording import facts
from gpuwatch.recording.batches import DTYPES
from gpuwatch.recording.contents import Recording
from gpuwatch.recording.format import STACK_SAMPLES, Batch
from gpuwatch.recording.writer import Writer

START = 1_700_000_000.0
INTERVAL = 1 / 32  # seconds between two samples


def user(line, code, function="<module>", **more):
    return facts.Frame(file="train.py", line=line, function=function, user=True, code=code, **more)


def library(file, function):
    return facts.Frame(file=f"site-packages/{file}", line=1, function=function)


# Stacks of a training loop, outermost frame first.
SETUP = (user(1, "build()"),)
LOADING = (user(2, "loader"), library("torch/utils/data/dataloader.py", "_BaseDataLoaderIter.__next__"))
COPYING = (user(3, "batch.cuda()"),)
FORWARD = (user(4, "model(batch)"), library("torch/nn/modules/module.py", "Module._call_impl"))
BACKWARD = (user(5, "loss.backward()"), library("torch/autograd/__init__.py", "backward"))
OPTIMIZER = (user(6, "optimizer.step()"), library("torch/optim/sgd.py", "SGD.step"))
READING = (user(7, "loss.item()"),)
LOGGING = (user(8, "log(metrics)"),)
SAVING = (user(9, "torch.save(state, path)"), library("torch/serialization.py", "save"))


class Builder:
    """One process. `spend` moves its clock, `now`, which counts seconds from the start."""

    def __init__(self, gpus=1, rank=None, world=1, **info):
        """The process has a CUDA context on each of its `gpus`. `info` has more fields of its ProcessInfo."""
        defaults = {"run_id": "built", "role": "script", "host": "node", "pid": 100 + (rank or 0), "cores": 8}
        self._info = facts.ProcessInfo(started=START, command=["python", "train.py"], **defaults | info)
        self.now, self._gpus = 0.0, range(gpus)
        self._facts, self._rows = [facts.Torch(version="2.13.0", cuda="13.0")], defaultdict(list)
        self._stacks, self._series, self._counts = {}, {}, Counter()
        for index in self._gpus:
            gpu = {"id": index, "uuid": f"GPU-{rank or 0}-{index}", "name": "Built GPU", "memory": 80 << 30}
            self.add(facts.NvmlDevice(**gpu), facts.CudaDevice(**gpu))
            self.add(facts.CudaContext(time=START, device=index, stack=facts.NONE))
        if rank is not None:
            self.add(facts.Rank(time=START, rank=rank, world=world, backend="gloo", stack=facts.NONE))
        self.row(STACK_SAMPLES, 0, 0, self.stack(SETUP), facts.NONE, 0, 0, 0)

    def add(self, *more_facts):
        self._facts += more_facts
        return self

    def row(self, table, time, *values):
        self._rows[table].append((time, *values))
        return self

    def stack(self, frames):
        """The number by which facts and samples name this stack."""
        if frames and frames not in self._stacks:
            parent = self.stack(frames[:-1])
            self._stacks[frames] = number = len(self._stacks)
            self.add(frames[-1]).row("nodes", parent, number)
        return self._stacks.get(frames, facts.NONE)

    def spend(self, seconds, frames, idle=False, late=0.0, flags=0, polled=True):
        """Adds the samples of this much time. `idle` is True, False, or the indices of the GPUs with no work."""
        assert seconds % INTERVAL == 0
        asked = sum(1 << index for index in self._gpus) * polled
        empty = asked * idle if isinstance(idle, bool) else sum(1 << index for index in idle)
        for _ in range(round(seconds / INTERVAL)):
            self.now += INTERVAL
            self.row(STACK_SAMPLES, self.now, late, self.stack(frames), facts.NONE, asked, empty, flags)
        return self

    def mark(self, kind, *times, label="SGD", **series):
        """Adds events of one series at these times, or else one event now."""
        key = kind, label, series.get("owner")
        if key not in self._series:
            self._series[key] = len(self._series)
            self.add(facts.Series(id=self._series[key], kind=kind, label=label, **series))
        for time in times or [self.now]:
            self._counts[key] += 1
            self.row("marks", time, self._series[key], self._counts[key])
        return self

    def train(self, steps, frames=LOGGING, seconds=0.0, **sampled):
        """Steps of 1 s. Each spends `seconds` in `frames`, by default with idle GPUs. Then they are busy."""
        for _ in range(steps):
            self.spend(seconds, frames, **{"idle": True} | sampled)
            self.spend(1 - seconds, BACKWARD, polled=sampled.get("polled", True)).mark("step")
        return self

    def utilization(self, percent, gpu=0):
        """NVML has read this value from the start until now."""
        for time in np.arange(0, self.now + INTERVAL, 0.25):
            self.row("utilization", time, gpu, percent)
        return self

    def build(self, ended=True):
        batch = self._batch(ended)
        batch.facts.insert(0, self._info)
        return Recording([batch])

    def measure(self, ended=True):
        return MeasuredRun(Job([self.build(ended)], live=False))

    def write(self, folder):
        writer = Writer(folder, self._info)
        writer.write_batch(self._batch(ended=True))
        writer.close()
        return folder

    def _batch(self, ended):
        tables = {name: np.array(rows, DTYPES[name]) for name, rows in self._rows.items()}
        for name in (name for name in tables if "time" in DTYPES[name].names):
            tables[name] = tables[name][np.argsort(tables[name]["time"], kind="stable")]
            tables[name]["time"] -= self.now  # a row's time counts from its batch's
        end = [facts.Ended(time=START + self.now, exit_code=0)] if ended else []
        return Batch(START + self.now, self._facts + end, {name: rows.tobytes() for name, rows in tables.items()})
