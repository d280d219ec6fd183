"""What the close look counted at each place that moves data between the host and a GPU."""

from dataclasses import dataclass

import numpy as np

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.timing.activities import Activity
from gpuwatch.recording.facts import Frame, Transfer

_SMALL_BYTES = 256 << 10  # a transfer below this costs its wait for the GPU, and not its bytes


@dataclass(frozen=True)
class CountedTransfer:
    fact: Transfer
    line: Frame | None  # the user's
    count: int
    size: float  # the mean, in bytes
    seconds: float  # in all

    @property
    def blocks(self) -> bool:
        return not (self.fact.non_blocking and self.fact.pinned)

    @property
    def is_small(self) -> bool:
        return self.size < _SMALL_BYTES

    @property
    def activity(self) -> Activity:
        if self.fact.to_host and self.is_small:
            return Activity.READING_VALUES
        # Most of a large tolist() is spent making Python numbers.
        return Activity.OTHER_PYTHON if self.fact.method == "tolist" else Activity.COPYING


def count_transfers(process: Process) -> list[CountedTransfer]:
    """The most frequent first."""
    table, facts = process.tables["transfers"], process.facts.by_id(Transfer)
    counts, sizes, seconds = (np.bincount(table["transfer"], table[name]) for name in ("count", "bytes", "seconds"))
    return [
        CountedTransfer(
            facts[n], process.stacks.user_frame(facts[n].stack), int(counts[n]), sizes[n] / counts[n], seconds[n]
        )
        for n in np.argsort(-counts).tolist()
        if counts[n] and n in facts
    ]
