"""The list of all rules, which is the only source of the ids, the colours and docs/findings.md."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum
from importlib import import_module
from typing import Any

from gpuwatch.analysis.diagnosis import Finding
from gpuwatch.recording.sources import WHERE_MODULES_RAN

Findings = Iterator[Finding]


class Family(Enum):
    """Each has a heading in the docs, a colour, and the sources that all its rules need."""

    DATA_PARALLEL = "DataParallel", "vermilion", WHERE_MODULES_RAN
    PLACEMENT = "Placement", "vermilion", WHERE_MODULES_RAN
    SETUP = "Setup", "sky", ()
    TIMING = "Timing", "rose", ()
    DISTRIBUTED = "Distributed", "violet", ()
    ENDINGS = "Endings", "wine", ()

    def __init__(self, heading: str, colour: str, needs: tuple[str, ...]) -> None:
        self.heading, self.colour, self.needs = heading, colour, needs


class Order(IntEnum):
    """A finding's place in the report. Among equals, the one that costs more GPU time comes first."""

    STOPS_THE_RUN = 0
    IS_THE_CRASH = 1  # and so it comes after whatever led to that
    BY_COST = 2
    LAST = 3


@dataclass
class Rule:
    """Use it as a decorator. The function's docstring is the finding's section in the docs."""

    id: str
    family: Family
    each_process: bool = False  # the function then takes a Process after the MeasuredRun
    gives_way_to: tuple[str, ...] = ()  # more exact findings; with any of them, this one is left out
    needs: tuple[str, ...] = ()  # sources, in addition to the family's; if one failed, the finding could be wrong
    explains_unused_gpus: bool = False
    title_names_gpus: bool = False  # or else the headline begins with the GPUs that got no work
    order: Order = Order.BY_COST
    # Given this finding and all findings, returns those that remain where two of them have one cause.
    merge: Callable[[Finding, list[Finding]], list[Finding]] | None = None

    def __call__(self, find: Callable[..., Findings]) -> Rule:
        if _declared.setdefault(self.id, self) is not self:
            raise ValueError(f"two rules have the id {self.id!r}")
        self.find: Any = find
        return self


# A rule that examines each process, and explains why some of its GPUs got no work.
UnusedGpuRule = functools.partial(Rule, each_process=True, explains_unused_gpus=True)
_declared: dict[str, Rule] = {}


@functools.cache
def all_rules() -> dict[str, Rule]:
    for module in pkgutil.walk_packages(import_module(__package__).__path__, f"{__package__}."):
        import_module(module.name)
    return _declared
