"""Decides at each optimizer step whether the gradients may have been averaged, and records only the result."""

import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord, Wrappers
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
    def __init__(self, recorder: Recorder, wrappers: Wrappers) -> None:
        self._recorder, self._wrappers = recorder, wrappers
        self._optimizers: dict[int, _OptimizerRecord] = {}
        self.passes: Counter[WrapperRecord] = Counter()  # the backward passes in which each DDP has synced
        self._exchanges = self._large_exchanges = self._reduced_bytes = 0
        self.wrappers_are_visible = True  # False once Dynamo may have compiled their calls

    def exchanged(self, size: int, reduces: bool) -> None:
        """Counts a collective that was called from Python."""
        self._exchanges += 1
        self._large_exchanges += size > _METRIC_BYTES
        self._reduced_bytes += size * reduces

    def stepped(self, optimizer: Optimizer, counter: EventCounter) -> None:
        if not dist.is_initialized():
            return
        record = self._optimizers.get(counter.fact.id)
        if record is None:
            self._optimizers[counter.fact.id] = self._inspect(optimizer, Reductions(id=counter.fact.id))
            return
        totals, fact = self._totals(record.wrappers), record.fact
        reduced = self._was_reduced(record, _Totals(*map(operator.sub, totals, record.totals)), counter)
        record.totals = totals
        if fact.unreduced or not reduced:
            fact.longest_before = max(fact.longest_before, fact.unreduced if reduced else 0)
            fact.unreduced = 0 if reduced else fact.unreduced + 1
            self._recorder.update(fact)
        if fact.unreduced == 1:  # the model may have been wrapped anew
            self._optimizers[counter.fact.id] = self._inspect(optimizer, fact)

    def _was_reduced(self, record: _OptimizerRecord, since: _Totals, counter: EventCounter) -> bool:
        outside = record.fact.outside_bytes
        if since.reduced_bytes >= (outside or counter.fact.parameter_bytes) / 2:
            return True
        if record.sharded or not self.wrappers_are_visible or not (record.wrappers or outside):
            return bool(since.passes or since.large_exchanges or since.unseen > 0)
        # Parameters beside a DDP may be sharded on purpose, and then activations are exchanged for them.
        return bool(since.large_exchanges if outside else since.passes)

    def _inspect(self, optimizer: Optimizer, fact: Reductions) -> _OptimizerRecord:
        ddps = [each for each in list(self._wrappers.by_id.values()) if each.fact.ranks]
        instances: dict[WrapperRecord, Any] = {each: each.instance() for each in ddps}
        held = {each: set(map(id, ddp.parameters())) for each, ddp in instances.items() if ddp is not None}
        parameters = parameters_of(optimizer)
        wrappers = [each for each, ids in held.items() if not ids.isdisjoint(map(id, parameters))]
        outside = [p for p in parameters if not any(id(p) in ids for ids in held.values()) and p.grad is not None]
        # An optimizer may step copies of a DDP's parameters, such as float32 masters.
        fact.outside_bytes = bytes_of(p for p in outside if not _is_copy(p, instances.values())) if held else 0
        sharded = any(type(parameter) is not nn.Parameter for parameter in parameters)
        return _OptimizerRecord(fact, wrappers, sharded, self._totals(wrappers))

    def _totals(self, wrappers: list[WrapperRecord]) -> _Totals:
        passes = sum(self.passes[wrapper] for wrapper in wrappers)
        unseen = internals.collectives_launched() - self._exchanges
        return _Totals(passes, self._reduced_bytes, self._large_exchanges, unseen)


def _is_copy(parameter: Any, wrappers: Iterable[Any]) -> bool:
    """Guesses whether it copies a DDP's parameter: it has another dtype, and the same shape or a flat one."""
    originals = (each for ddp in wrappers if ddp is not None for each in ddp.parameters())
    flat = (parameter.numel(),)
    return any(each.dtype != parameter.dtype and parameter.shape in (each.shape, flat) for each in originals)
