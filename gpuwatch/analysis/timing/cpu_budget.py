"""How many cores a process had, and how much of them it and its DataLoader workers used."""

from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.timing.samples import Samples
from gpuwatch.recording.facts import Loader, Torch

_SATURATED = 0.8


@dataclass(frozen=True)
class Cores:
    available: float  # to the ranks of this host together
    by_quota: bool
    ranks: int  # that share them
    workers: int  # of one rank
    threads: int
    used: float | None  # by all those ranks and their workers, in steady training
    worker_load: float | None  # of a core, for each worker
    worker_runnable: float  # the share of polls that found a worker on a core, or waiting for one
    worker_on_disk: float  # and the share that found it waiting for the disk
    worker_reads: float  # bytes a second

    @property
    def for_workers(self) -> int:
        """For one rank, with a core left for its training loop."""
        return max(int(self.available / self.ranks) - 1, 1)

    @property
    def limited(self) -> bool:
        """The cores are nearly all in use, and there are more workers or threads than cores."""
        wanted = self.ranks * max(self.workers + 1, self.threads)
        return self.used is not None and wanted > self.available and self.used >= _SATURATED * self.available


def find_cores(samples: Samples, on_host: list[Samples]) -> Cores:
    info = samples.process.info
    affinity = info.cores or 1
    sharing = [each for each in on_host if each.process.info.first_core == info.first_core]
    means = [_steady_means(each) for each in sharing]
    own, torch = _steady_means(samples), samples.process.facts.last(Torch)
    polled = own.get("workers", 0)
    return Cores(
        available=min(affinity, info.quota or affinity),
        by_quota=info.quota is not None and info.quota < affinity,
        ranks=len(sharing),
        workers=max((loader.workers for loader in samples.process.facts.all(Loader)), default=0),
        threads=(torch and torch.threads) or 1,
        used=sum(each.get("own", 0) + each.get("worker_cores", 0) for each in means) if own else None,
        worker_load=own["worker_cores"] / polled if polled else None,
        worker_runnable=own["workers_runnable"] / polled if polled else 0.0,
        worker_on_disk=own["workers_on_disk"] / polled if polled else 0.0,
        worker_reads=float(np.nan_to_num(own.get("worker_read", 0))),
    )


def _steady_means(samples: Samples) -> dict[str, float]:
    table = samples.process.tables["cpu"]
    # A row covers the time since the one before, so both ends must lie in the loop.
    in_loop = samples.phases.in_loop(table["time"])
    rows = in_loop & np.concatenate([[False], in_loop[:-1]]) if len(in_loop) else in_loop
    return {name: float(values[rows].mean()) for name, values in table.items()} if rows.any() else {}
