"""One recorded Python process: who it is, its clock, and the parts of its recording."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpuwatch.analysis.recorded.events import AllEvents
from gpuwatch.analysis.recorded.modules import Calls, Modules
from gpuwatch.analysis.recorded.source_file import UserCode
from gpuwatch.analysis.recorded.stacks import Stacks
from gpuwatch.recording.contents import Recording
from gpuwatch.recording.facts import CallSite, Ended, Frame, Missing, Module, Raised, Rank, Series, Wrapper


class Process:
    def __init__(self, recording: Recording) -> None:
        facts = self.facts = recording.facts
        self.info, self.host = recording.info, recording.info.host
        self.last_written, self._read_since = recording.last_written, recording.since
        self.origin = 0.0  # this process's clock at the start of the job
        self.process_group, self.raised = facts.last(Rank), facts.last(Raised)
        self.tables = {name: dict(table) for name, table in recording.tables.items()}
        self.events = AllEvents(self.tables.pop("marks"), facts.by_id(Series))
        self.code = UserCode(facts, self.info.directory)
        self.stacks = Stacks(self.tables["nodes"], facts.all(Frame), self.code)
        self.modules, self.wrappers = Modules(facts.by_id(Module)), facts.by_id(Wrapper)
        self.calls = Calls(facts, self.tables["calls"], self.events.of("step"))

    def set_origin(self, origin: float) -> None:
        """From here on, times in the tables count from the start of the job."""
        self.origin = origin
        self.correct_times(lambda _: origin)

    def correct_times(self, excess: Callable[[np.ndarray], np.ndarray | float]) -> None:
        for table in self.tables.values():
            if "time" in table:
                table["time"] = table["time"] - excess(table["time"])  # a new array: the old is the recording's
        for events in self.events:
            events.times[:] -= excess(events.times)

    def at(self, recorded: float) -> float:
        return recorded - self.origin

    @property
    def start(self) -> float:
        return self.at(self.info.started)

    @property
    def since(self) -> float:
        """The start of the part that is judged."""
        return 0.0 if self._read_since is None else self.at(self._read_since)

    @property
    def end(self) -> float:
        ended = self.facts.last(Ended)
        return self.at(ended.time if ended else self.last_written)

    @property
    def has_ended(self) -> bool:
        return self.facts.last(Ended) is not None

    @cached_property
    def failures(self) -> dict[str, str]:
        """The sources that failed, each with the reason."""
        return {each.what: each.why for each in self.facts.all(Missing) if each.failed}

    @property
    def name_in_job(self) -> str:
        return f"rank {self.rank}" if self.world > 1 else "the script"

    @cached_property
    def rank(self) -> int | None:
        """Known even for a rank that has not joined its group yet."""
        return self.process_group.rank if self.process_group else self._variable("RANK")

    @cached_property
    def world(self) -> int:
        if self.process_group:
            return self.process_group.world
        return (self.rank is not None and self._variable("WORLD_SIZE")) or 1

    def _variable(self, name: str) -> int | None:
        value = self.info.environment.get(name, "")
        return int(value) if value.isdecimal() else None

    @property
    def trains(self) -> bool:
        """Launchers and helpers import torch too."""
        return bool(self.process_group or self.facts.all(CallSite) or self.facts.all(Series))
