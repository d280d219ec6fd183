"""A process's modules, and the calls of them that were observed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuwatch.analysis.recorded.events import Events
from gpuwatch.recording.contents import Facts, Table
from gpuwatch.recording.facts import CallSite, Compile, HookCoverage, Module


@dataclass(frozen=True, eq=False)
class Call:
    """All the observed calls of one site."""

    site: CallSite
    count: int
    work: float  # estimated for the whole run; 0 for a container


class Modules(dict[int, Module]):
    def lineage(self, module: int) -> list[Module]:
        """From the root down to the module."""
        line: list[Module] = []
        while module in self and len(line) < len(self):
            line.append(self[module])
            module = line[-1].parent
        return line[::-1]

    def path(self, module: int) -> str:
        """As in "DataParallel.module.down.0"."""
        return ".".join(each.name if depth else each.kind for depth, each in enumerate(self.lineage(module)))

    def name(self, module: int) -> str:
        """The qualified name as named_modules() has it, or the class of a root."""
        line = self.lineage(module)
        return ".".join(each.name for each in line[1:]) or (line[0].kind if line else "?")

    def label(self, module: int) -> str:
        """Its name in a sentence, where "0" alone would say nothing."""
        name = self.name(module)
        return self.path(module) if name.isdigit() else name

    def kind(self, module: int) -> str:
        return self[module].kind if module in self else "?"

    def has_weights(self, module: int) -> bool:
        return any(self[each].parameter_bytes for each in self.subtree(module) if each in self)

    def subtree(self, module: int) -> list[int]:
        found = [module]
        for each in found:
            found += [child for child in self.children.get(each, ()) if child != module]
        return found

    @cached_property
    def children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for module in self.values():
            children.setdefault(module.parent, []).append(module.id)
        return children


class Calls(list[Call]):
    def __init__(self, facts: Facts, table: Table, optimizer_steps: list[Events]) -> None:
        self.sites = facts.by_id(CallSite)
        # With torch.compile, some calls could not be seen.
        self.some_compiled = any(coverage.compiled for coverage in facts.all(HookCoverage))
        counts, works = (np.bincount(table["site"], table[column]).tolist() for column in ("count", "work"))
        work_by_device: dict[int, float] = {}
        for site, (count, work) in enumerate(zip(counts, works, strict=True)):
            if count and site in self.sites:
                self.append(Call(self.sites[site], int(count), work))
                if work:
                    work_by_device[self.sites[site].device] = work_by_device.get(self.sites[site].device, 0) + work
        # Where compiled code hides every call, the devices of the optimizers' parameters say where the work ran.
        hidden = not work_by_device or (facts.all(Compile) and max(work_by_device) < 0)
        inferred = {device: 1.0 for steps in optimizer_steps for device in steps.series.devices} if hidden else {}
        self.work_by_device = inferred or work_by_device
