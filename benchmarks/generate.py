"""Writes the recording of a large DDP job that never ran, at about the rates at which capture writes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuwatch.recording import facts, summary
from gpuwatch.recording.format import TABLES, Batch
from gpuwatch.recording.writer import Writer

START, DAY = 1_700_000_000.0, 86_400
GPUS_PER_HOST, LAYERS, WARM_UP = 8, 100, 5.0
SOURCE = "for batch in loader:\n    loss = model(batch)\n    loss.backward()\n    optimizer.step()\n    log(loss)\n"
FORWARD, BACKWARD, LOG = 1, 3, 4  # nodes


@dataclass
class Job:
    ranks: int
    seconds: int
    step: float = 0.1
    straggler: int | None = None  # logs for half a step before every step
    stall: tuple[float, float] | None = None  # in which every rank logs
    skew: float = 0.0  # seconds that each host's clock is ahead of the one before
    drift: float = 0.0  # and the share by which it runs faster
    traffic: float = 0.0  # seconds of each step's all-reduce that compute does not hide

    def write(self, run: Path) -> Path:
        for rank in range(self.ranks):
            self._write_rank(run, rank)
        return run

    def _write_rank(self, run: Path, rank: int) -> None:
        host, index = divmod(rank, GPUS_PER_HOST)
        started = START + host * self.skew
        process = facts.ProcessInfo(
            run_id="generated", role="script", host=f"node{host}", pid=1000 + rank, started=started, cores=96
        )
        process.command = ["torchrun", "train.py"]
        writer = Writer(run, process)
        writer.save_summary = summary.save
        nodes = [(-1, 0), (0, 4), (-1, 1), (2, 5), (-1, 2), (-1, 3)]
        writer.write(started, self._facts(rank, host, index, started), {"nodes": nodes})
        # Capture writes every second. Larger batches make the days that no report reads in full quicker to write.
        recent = max(self.seconds - DAY, 0)
        edges = np.concatenate([np.arange(0, recent, 60), np.arange(recent, self.seconds + 1)])
        tables = {name: _by_batch(name, columns, edges) for name, columns in self._rows(rank, index).items()}
        for n, second in enumerate(edges[1:].tolist()):
            time = started + second * (1 + host * self.drift)
            writer.write_batch(Batch(time, [], {name: rows[n] for name, rows in tables.items() if rows[n]}))
        writer.write(time, [facts.Ended(time=time)], {})
        writer.close()

    def _facts(self, rank: int, host: int, index: int, started: float) -> list[facts.Fact]:
        everyone, uuids = f"0-{self.ranks - 1}", [f"GPU-{host}-{n}" for n in range(min(GPUS_PER_HOST, self.ranks))]
        lines = {2: "model(batch)", 3: "loss.backward()", 5: "log(loss)", 4: "optimizer.step()"}
        return [
            facts.HookCoverage(sampled=True),
            facts.Torch(version="2.11.0", cuda="13.0"),
            facts.Source(path="train.py", text=SOURCE),
            *(facts.Frame(file="train.py", line=n, function="<module>", user=True, code=c) for n, c in lines.items()),
            facts.Frame(file="torch/nn/modules/module.py", line=1, function="Module._call_impl"),
            facts.Frame(file="torch/autograd/__init__.py", line=1, function="backward"),
            *(facts.NvmlDevice(id=n, uuid=uuid, name="Generated GPU", memory=80 << 30) for n, uuid in enumerate(uuids)),
            *(facts.CudaDevice(id=n, uuid=uuid, name="Generated GPU", memory=80 << 30) for n, uuid in enumerate(uuids)),
            facts.CudaContext(time=started, device=index, stack=facts.NONE),
            facts.Rank(time=started + 1, rank=rank, world=self.ranks, backend="nccl", stack=facts.NONE),
            facts.Module(id=0, parent=facts.NONE, name="", kind="DistributedDataParallel"),
            facts.Module(id=1, parent=0, name="module", kind="Sequential"),
            *(
                facts.Module(id=n + 2, parent=1, name=str(n), kind="Linear", parameter_bytes=4096)
                for n in range(LAYERS)
            ),
            facts.Wrapper(
                id=0,
                kind="DistributedDataParallel",
                module=0,
                inner=1,
                device_ids=[index],
                stack=0,
                ranks=everyone,
                calls=int(self.seconds / self.step),
            ),
            *(
                facts.CallSite(
                    id=n, module=n, device=index, stack=0, shape=[32, 32], outermost=not n, wrapper=0 if n else -1
                )
                for n in range(LAYERS + 2)
            ),
            facts.Series(id=0, kind="step", label="AdamW", stack=5, devices=[index]),
            facts.Series(id=1, kind="forward", label="DistributedDataParallel", stack=0, owner=0),
            facts.Series(id=2, kind=facts.COLLECTIVE, label="gradients 0", stack=2, ranks=everyone),
            facts.AllReduceTiming(
                time=started + 9, seconds=self.traffic + 0.01, overlapped=0.01, gradient_bytes=1 << 30
            ),
        ]

    def _rows(self, rank: int, index: int) -> dict[str, dict[str, np.ndarray | float]]:
        random = np.random.default_rng(rank)
        stall_from, stall_to = self.stall or (0.0, 0.0)
        begins = np.arange(WARM_UP, self.seconds - 1, self.step)
        begins = begins[(begins < stall_from - self.step) | (begins >= stall_to)]
        lateness = self.step / 2 * (rank == self.straggler)
        offsets = {1: lateness, 2: lateness + self.step / 4, 0: self.step * 0.99}
        events = np.stack([begins + offset + random.normal(0, 1e-4, len(begins)) for offset in offsets.values()], 1)

        # 20 stack samples a second, and 10 after two minutes: more than capture's, which slow down sooner.
        times = np.concatenate([np.arange(0, min(self.seconds, 120), 0.05), np.arange(120, self.seconds, 0.1)])
        times += random.uniform(0, 0.049, len(times))
        into_step = (times - WARM_UP) % self.step
        logs = (into_step < lateness) | ((times >= stall_from) & (times < stall_to)) | (times < WARM_UP)
        stack = np.where(logs, LOG, np.where(into_step < lateness + self.step / 4, FORWARD, BACKWARD))

        samples, polls = np.arange(0.2, self.seconds, 0.2), np.arange(0, self.seconds, 0.75)
        stalled = (samples < WARM_UP) | ((samples > stall_from) & (samples <= stall_to))
        opened = np.concatenate([np.arange(WARM_UP, min(self.seconds, 600), 3.4), np.arange(600, self.seconds, 13.6)])
        windows = np.repeat(opened, LAYERS + 2)
        sites = np.arange(len(windows)) % (LAYERS + 2)
        return {
            "probes": {"time": times, "stack": stack, "module": -1, "asked": 1 << index, "empty": logs << index},
            "marks": {
                "time": events.ravel(),
                "series": np.tile(list(offsets), len(begins)),
                "count": np.repeat(np.arange(len(begins)) + 1, 3),
            },
            "calls": {"time": windows, "site": sites, "count": 2, "work": (sites > 1) * 1e6},
            "utilization": {
                "time": samples,
                "nvml_index": index,
                "percent": ~stalled * round(100 - 100 * lateness / self.step),
            },
            "readings": {
                "time": polls,
                "nvml_index": index,
                "percent": 99,
                "memory": 60e3,
                "power": 600,
                "clock": 1980,
                "sm_activity": 70,
            },
        }


def _by_batch(table: str, columns: dict[str, np.ndarray | float], edges: np.ndarray) -> list[bytes]:
    times = np.asarray(columns["time"])
    rows = np.zeros(len(times), [(name, "<" + code) for name, code in TABLES[table].items()])
    positions = np.searchsorted(times, edges)
    written = np.pad(np.repeat(edges[1:], np.diff(positions)), (positions[0], len(times) - positions[-1]))
    for name, values in (columns | {"time": times - written}).items():
        rows[name] = values
    data, ends = rows.tobytes(), positions * rows.itemsize
    return [data[start:end] for start, end in zip(ends[:-1].tolist(), ends[1:].tolist(), strict=True)]
