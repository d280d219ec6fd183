"""One recorded Python process, with its stacks, modules and marks made easy to ask about."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np

from gpuwatch.analysis.model import Location
from gpuwatch.analysis.source_file import SourceFile, source_files
from gpuwatch.recording.facts import (
    CPU,
    NONE,
    Compile,
    Ended,
    Frame,
    Missing,
    Module,
    Observation,
    Raised,
    Rank,
    Series,
    Site,
    SourceChanged,
    Wrapper,
)
from gpuwatch.recording.log import Log

_EXCERPT_LINES = 2


@dataclass(frozen=True, eq=False)
class Call:
    """All the observed calls of one site."""

    site: Site
    count: int
    work: float  # estimated for the whole run; 0 for a container


@dataclass(frozen=True, eq=False)
class Events:
    """The recorded marks of one series. Where `counts` skips, the events between were evenly spread."""

    series: Series
    times: np.ndarray
    counts: np.ndarray

    @property
    def total(self) -> int:
        return int(self.counts[-1])

    @property
    def in_view(self) -> int:
        """Fewer than all, where only the end of a long run was read."""
        return int(self.counts[-1] - self.counts[0]) + 1

    @property
    def longest_gap(self) -> float:
        return float(np.diff(self.times).max(initial=0))

    def count_at(self, time: float | np.ndarray) -> np.ndarray:
        return np.interp(time, self.times, self.counts, left=0)


class Program:
    def __init__(self, log: Log) -> None:
        self.log, self.process = log, log.process
        self.host = self.process.host
        self.origin = 0.0  # this process's clock at the start of the job
        self.joined, self.raised = log.last(Rank), log.last(Raised)
        self.modules, self.wrappers = log.by_id(Module), log.by_id(Wrapper)
        self.events = _split_marks(log)
        self._stacks: dict[int, tuple[Frame, ...]] = {NONE: ()}

    def set_origin(self, origin: float) -> None:
        """From here on, times in the tables count from the start of the job."""
        self.origin = origin
        self.correct_times(lambda _: origin)

    def correct_times(self, excess: Callable[[np.ndarray], np.ndarray | float]) -> None:
        for table in self.log.tables.values():
            if "time" in table:
                table["time"] -= excess(table["time"])
        for events in self.events:
            events.times[:] -= excess(events.times)

    def at(self, recorded: float) -> float:
        return recorded - self.origin

    @property
    def start(self) -> float:
        return self.at(self.process.started)

    @property
    def since(self) -> float:
        """From when all of the recording was read."""
        return 0.0 if self.log.since is None else self.at(self.log.since)

    @property
    def end(self) -> float:
        ended = self.log.last(Ended)
        return self.at(ended.time if ended else self.log.last_written)

    @property
    def has_ended(self) -> bool:
        return self.log.last(Ended) is not None

    @cached_property
    def failures(self) -> dict[str, str]:
        """Why each source failed that did."""
        return {each.what: each.why for each in self.log.all(Missing) if each.failed}

    @property
    def name_in_job(self) -> str:
        return f"rank {self.rank}" if self.world > 1 else "the script"

    @cached_property
    def rank(self) -> int | None:
        """Also of a rank that has not joined its group yet."""
        return self.joined.rank if self.joined else self._variable("RANK")

    @cached_property
    def world(self) -> int:
        return self.joined.world if self.joined else (self.rank is not None and self._variable("WORLD_SIZE")) or 1

    def _variable(self, name: str) -> int | None:
        value = self.process.environment.get(name, "")
        return int(value) if value.isdecimal() else None

    # Code

    def stack(self, node: int) -> tuple[Frame, ...]:
        """Outermost first."""
        parents, frames = self._nodes
        if not 0 <= node < len(parents):  # a running job may not have written it yet
            return ()
        missing = []
        while node not in self._stacks:
            missing.append(node)
            node = parents[node]
        stack = self._stacks[node]
        for node in reversed(missing):
            stack = self._stacks[node] = (*stack, self.log.all(Frame)[frames[node]])
        return stack

    def user_frames(self, node: int) -> list[Frame]:
        return [frame for frame in self.stack(node) if frame.user]

    def user_frame(self, node: int) -> Frame | None:
        return next((frame for frame in reversed(self.stack(node)) if frame.user), None)

    def user_part(self, node: int) -> int:
        """The stack up to the user's innermost frame."""
        parents, _ = self._nodes
        while node != NONE and (frames := self.stack(node)) and not frames[-1].user:
            node = parents[node]
        return node

    def locate(self, node: int) -> Location | None:
        return self.location_of(self.user_frame(node))

    def location_of(self, frame: Frame | None) -> Location | None:
        return self.location(frame.file, frame.line, frame.function) if frame else None

    def location(self, file: str, line: int, function: str = "") -> Location:
        source, nearby = self.files.get(file), range(line - _EXCERPT_LINES, line + _EXCERPT_LINES + 1)
        excerpt = tuple((n, text[:300]) for n in nearby if source and (text := source.line(n)) is not None)
        return Location(self.short_path(file), line, function, excerpt)

    def line_of(self, frame: Frame) -> str:
        if frame.file in self.changed_files:
            return ""
        source = self.files.get(frame.file)
        return ((source and source.line(frame.line)) or frame.code).strip()

    def short_path(self, file: str) -> str:
        path = PureWindowsPath(file) if "\\" in file else PurePosixPath(file)
        if file in self.files and (cell := self.files[file].source.cell):
            return f"In[{cell}]"
        directory = self.process.directory
        return path.relative_to(directory).as_posix() if directory and path.is_relative_to(directory) else file

    @cached_property
    def files(self) -> dict[str, SourceFile]:
        return source_files(self.log)

    @cached_property
    def changed_files(self) -> list[str]:
        return [each.path for each in self.log.all(SourceChanged)]

    @cached_property
    def sources(self) -> dict[str, str]:
        return {path: file.text for path, file in self.files.items()}

    @cached_property
    def _nodes(self) -> tuple[list[int], list[int]]:
        nodes = self.log.tables["nodes"]
        return nodes["parent"].tolist(), nodes["frame"].tolist()

    # Modules

    def lineage(self, module: int) -> list[Module]:
        """From the root down to the module."""
        line: list[Module] = []
        while module in self.modules and len(line) < len(self.modules):
            line.append(self.modules[module])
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
        """Its name in a sentence, where a bare "0" would say nothing."""
        name = self.name(module)
        return self.path(module) if name.isdigit() else name

    def kind(self, module: int) -> str:
        return self.modules[module].kind if module in self.modules else "?"

    def has_weights(self, module: int) -> bool:
        return any(self.modules[each].parameter_bytes for each in self.subtree(module) if each in self.modules)

    def subtree(self, module: int) -> list[int]:
        found = [module]
        for each in found:
            found += [child for child in self.children.get(each, ()) if child != module]
        return found

    @cached_property
    def children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for module in self.modules.values():
            children.setdefault(module.parent, []).append(module.id)
        return children

    @cached_property
    def sites(self) -> dict[int, Site]:
        return self.log.by_id(Site)

    @cached_property
    def calls(self) -> list[Call]:
        table = self.log.tables["calls"]
        counts, works = (np.bincount(table["site"], table[column]).tolist() for column in ("count", "work"))
        totals = enumerate(zip(counts, works, strict=True))
        return [
            Call(self.sites[site], int(count), work) for site, (count, work) in totals if count and site in self.sites
        ]

    @property
    def compiles(self) -> bool:
        """torch.compile was in play, so some module calls could not be seen."""
        return any(observation.compiled for observation in self.log.all(Observation))

    @cached_property
    def work_by_device(self) -> dict[int, float]:
        """Where compiled code hides every call, inferred from the devices of the optimizers' parameters."""
        work: dict[int, float] = {}
        for call in self.calls:
            if call.work:
                work[call.site.device] = work.get(call.site.device, 0) + call.work
        if not work or (self.log.all(Compile) and max(work) < 0):
            work = {device: 1.0 for steps in self.events_of("step") for device in steps.series.devices} or work
        return work

    # Progress

    def events_of(self, *kinds: str) -> list[Events]:
        return [events for events in self.events if events.series.kind in kinds]

    @property
    def steps_on_cpu(self) -> bool:
        """Some optimizer has all its parameters on the CPU."""
        return any(steps.series.devices == [CPU] for steps in self.events_of("step"))

    @property
    def trains(self) -> bool:
        """Launchers and helpers import torch too."""
        return bool(self.joined or self.log.all(Site) or self.log.all(Series))


def _split_marks(log: Log) -> list[Events]:
    marks, series = log.tables.pop("marks"), log.by_id(Series)  # a day of marks is too much to hold twice
    numbers = [number for number in np.flatnonzero(np.bincount(marks["series"])).tolist() if number in series]
    rows = {number: np.flatnonzero(marks["series"] == number) for number in numbers}
    return [Events(series[n], marks["time"][each], marks["count"][each].astype(np.int32)) for n, each in rows.items()]
