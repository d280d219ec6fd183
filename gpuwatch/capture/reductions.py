"""Checks, at each optimizer step of a rank, whether anything could have averaged the gradients."""

from __future__ import annotations

from collections import Counter as Tally
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import Optimizer

from gpuwatch.capture.marks import Counter
from gpuwatch.capture.recorder import Recorder
from gpuwatch.capture.steps import parameters_of
from gpuwatch.capture.wrappers import Tracked
from gpuwatch.recording.facts import Reductions

PROBE = "gradient reductions"
_METRIC_BYTES = 256


@dataclass
class _Watched:
    fact: Reductions
    wrappers: list[Tracked]
    totals: tuple[int, ...]


class Reducing:
    def __init__(self, recorder: Recorder, wrappers: list[Tracked]) -> None:
        self._recorder, self._wrappers = recorder, wrappers
        self._watched: dict[int, _Watched] = {}
        self._passes: Tally[Tracked] = Tally()
        self._exchanges = self._large_exchanges = self._reduced_bytes = 0
        self.wrappers_are_visible = True  # not where Dynamo may have traced their calls away

    def armed(self, wrapper: Tracked) -> None:
        """This DDP will reduce in the next backward pass."""
        self._passes[wrapper] += 1

    def passes(self, wrapper: Tracked) -> int:
        return self._passes[wrapper]

    def exchanged(self, size: int, reduces: bool) -> None:
        """A collective that was called from Python."""
        self._exchanges += 1
        self._large_exchanges += size > _METRIC_BYTES
        self._reduced_bytes += size * reduces

    def stepped(self, optimizer: Optimizer, counter: Counter) -> None:
        if not dist.is_initialized():
            return
        watched = self._watched.get(counter.fact.id)
        if watched is None:
            wrappers = self._wrappers_of(optimizer)
            self._watched[counter.fact.id] = _Watched(Reductions(id=counter.fact.id), wrappers, self._totals(wrappers))
            return
        if watched.fact.unreduced:  # the model may have been wrapped anew
            watched.wrappers += [each for each in self._new_wrappers(watched) if _holds(each, optimizer)]
        totals = self._totals(watched.wrappers)
        passes, reduced_bytes, large, unseen = (a - b for a, b in zip(totals, watched.totals, strict=True))
        if watched.wrappers and self.wrappers_are_visible:
            reduced = passes or reduced_bytes >= counter.fact.parameter_bytes / 2
        else:
            reduced = passes or large or unseen > 0 or reduced_bytes >= counter.fact.parameter_bytes / 2
        fact, watched.totals = watched.fact, totals
        if fact.unreduced or not reduced:
            fact.longest_before = max(fact.longest_before, fact.unreduced if reduced else 0)
            fact.unreduced = 0 if reduced else fact.unreduced + 1
            self._recorder.update(fact)

    def _new_wrappers(self, watched: _Watched) -> list[Tracked]:
        return [each for each in self._passes if each not in watched.wrappers]

    def _wrappers_of(self, optimizer: Optimizer) -> list[Tracked]:
        distributed = (each for each in self._wrappers if each.fact.kind == "DistributedDataParallel")
        return [each for each in distributed if _holds(each, optimizer)]

    def _totals(self, wrappers: list[Tracked]) -> tuple[int, ...]:
        passes = sum(self._passes[wrapper] for wrapper in wrappers)
        return passes, self._reduced_bytes, self._large_exchanges, self._all_collectives() - self._exchanges

    def _all_collectives(self) -> int:
        """The backends' own counts, which include what C++ and compiled code launch."""
        groups: Any = list(dist.distributed_c10d._world.pg_map)
        backends = {id(b): b for group in groups for b in map(group._get_backend, group._device_types)}
        return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def _holds(wrapper: Tracked, optimizer: Optimizer) -> bool:
    instance: Any = wrapper.instance()
    return instance is not None and not set(map(id, parameters_of(optimizer))).isdisjoint(
        map(id, instance.parameters())
    )
