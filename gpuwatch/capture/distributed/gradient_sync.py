"""Checks, at each optimizer step of a rank, whether anything could have averaged the gradients."""

import operator
from collections import Counter as Tally
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.event_counters import Counter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord
from gpuwatch.capture.torch_access.tensor_info import bytes_of
from gpuwatch.capture.training.optimizer_steps import parameters_of
from gpuwatch.recording.facts import Reductions

_METRIC_BYTES = 256


class _Totals(NamedTuple):
    passes: int  # of the optimizer's wrappers
    reduced_bytes: int
    large_exchanges: int
    unseen: int  # collectives that did not come from Python


@dataclass
class _OptimizerRecord:
    fact: Reductions
    wrappers: list[WrapperRecord]
    sharded: bool
    totals: _Totals


class GradientSync:
    def __init__(self, recorder: Recorder, wrappers: list[WrapperRecord]) -> None:
        self._recorder, self._wrappers = recorder, wrappers
        self._watched: dict[int, _OptimizerRecord] = {}
        self._passes: Tally[WrapperRecord] = Tally()
        self._exchanges = self._large_exchanges = self._reduced_bytes = 0
        self.wrappers_are_visible = True  # not where Dynamo may have traced their calls away

    def reduces(self, wrapper: WrapperRecord) -> None:
        """A backward pass begins in which this DDP reduces."""
        self._passes[wrapper] += 1

    def passes(self, wrapper: WrapperRecord) -> int:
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
            self._watched[counter.fact.id] = self._watch(optimizer, Reductions(id=counter.fact.id))
            return
        totals, fact = self._totals(watched.wrappers), watched.fact
        reduced = self._was_reduced(watched, _Totals(*map(operator.sub, totals, watched.totals)), counter)
        watched.totals = totals
        if fact.unreduced or not reduced:
            fact.longest_before = max(fact.longest_before, fact.unreduced if reduced else 0)
            fact.unreduced = 0 if reduced else fact.unreduced + 1
            self._recorder.update(fact)
        if fact.unreduced == 1:  # the model may have been wrapped anew
            self._watched[counter.fact.id] = self._watch(optimizer, fact)

    def _was_reduced(self, watched: _OptimizerRecord, since: _Totals, counter: Counter) -> bool:
        outside = watched.fact.outside_bytes
        if since.reduced_bytes >= (outside or counter.fact.parameter_bytes) / 2:
            return True
        if watched.sharded or not self.wrappers_are_visible or not (watched.wrappers or outside):
            return bool(since.passes or since.large_exchanges or since.unseen > 0)
        # Parameters beside a DDP may be sharded on purpose, and then activations are exchanged for them.
        return bool(since.large_exchanges if outside else since.passes)

    def _watch(self, optimizer: Optimizer, fact: Reductions) -> _OptimizerRecord:
        instances: dict[WrapperRecord, Any] = {each: each.instance() for each in self._wrappers if each.fact.ranks}
        held = {each: set(map(id, ddp.parameters())) for each, ddp in instances.items() if ddp is not None}
        parameters = parameters_of(optimizer)
        wrappers = [each for each, ids in held.items() if not ids.isdisjoint(map(id, parameters))]
        outside = [p for p in parameters if not any(id(p) in ids for ids in held.values()) and p.grad is not None]
        # An optimizer may step copies of a DDP's parameters, such as float32 masters.
        fact.outside_bytes = bytes_of(p for p in outside if not _is_copy(p, instances.values())) if held else 0
        sharded = any(type(parameter) is not nn.Parameter for parameter in parameters)
        return _OptimizerRecord(fact, wrappers, sharded, self._totals(wrappers))

    def _totals(self, wrappers: list[WrapperRecord]) -> _Totals:
        passes = sum(self._passes[wrapper] for wrapper in wrappers)
        unseen = internals.collectives_launched() - self._exchanges
        return _Totals(passes, self._reduced_bytes, self._large_exchanges, unseen)


def _is_copy(parameter: Any, wrappers: Iterable[Any]) -> bool:
    """Of a parameter of lower precision, going by its shape or its being flat."""
    originals = (each for ddp in wrappers if ddp is not None for each in ddp.parameters())
    return any(
        each.dtype != parameter.dtype and parameter.shape in (each.shape, (parameter.numel(),)) for each in originals
    )
