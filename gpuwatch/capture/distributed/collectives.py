"""Records when this rank arrives at each collective. It adds no communication of its own."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gpuwatch.capture.core import internals
from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.event_counters import EventCounter
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.core.stack_table import callers
from gpuwatch.capture.distributed.gradient_sync import GradientSync
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord, Wrappers, ranks_of
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import bytes_of, named_tensors
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, AllReduceTiming, Rank

# DDP times its first ten backward passes and then each hundredth, and has the result at the next.
_TIMED_CALLS, _TIMED_EVERY = range(6, 12), 100


class Collectives:
    def __init__(self, recorder: Recorder, wrappers: Wrappers, sync: GradientSync, on_join: Callable[[], None]) -> None:
        self._recorder, self._stacks = recorder, recorder.stacks
        self._wrappers, self._sync, self._on_join = wrappers, sync, on_join
        self._counters: dict[tuple[str, str], EventCounter] = {}
        self._pending: dict[WrapperRecord, Any] = {}  # the DDPs that sync in the next backward pass, and their groups
        self._attached = False
        watch_calls(recorder, sources.COLLECTIVES, *internals.GROUP_JOINED.slot, after=self._joined)
        self._joined()

    def _joined(self, *_: object) -> None:
        if not dist.is_initialized():
            return
        rank, world, backend = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
        self._recorder.add(Rank(time=now(), rank=rank, world=world, backend=backend, stack=self._stacks.here()))
        if self._attached:
            return
        self._attached = True
        watch = functools.partial(watch_calls, self._recorder, sources.COLLECTIVES)
        watch(*internals.DDP_PRE_FORWARD.slot, before=self._forward_begins, after=self._forward_prepared)
        if world == 1:
            return
        watch(*internals.DDP_SYNC_BUFFERS.slot, before=self._buffers_sync)
        watch(*internals.BACKWARD_STARTS.slot, after=self._backward_begins)
        for name in (*internals.COLLECTIVES, *internals.POINT_TO_POINT):
            if hasattr(dist.ProcessGroup, name):
                watch(dist.ProcessGroup, name, before=functools.partial(self._collective, name.strip("_")))
        self._on_join()

    def _arrive(self, group: Any, operation: str) -> None:
        key = group.group_name, operation
        if key not in self._counters:
            label, stack, ranks = f"{operation} {group.group_name}", self._stacks.here(), ranks_of(group)
            self._counters[key] = self._recorder.counters.new(kind=COLLECTIVE, label=label, stack=stack, ranks=ranks)
        self._counters[key].count()

    def _collective(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in internals.POINT_TO_POINT:
            self._sync.exchanged(sys.maxsize, reduces=True)
        else:
            self._arrive(args[0], name)
            self._sync.exchanged(bytes_of(t for _, t in named_tensors(args[1:3])), reduces="reduce" in name)

    def _forward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper = args[0]
        record = self._wrappers.of(wrapper)
        self._wrappers.count_call(record)
        if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
            self._pending[record] = weakref.ref(wrapper.process_group)

    def _forward_prepared(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        wrapper = args[0]
        if not (wrapper.device_ids or wrapper.device_type == "cuda") or not self._pending:
            return
        passes = self._sync.passes[self._wrappers.of(wrapper)] + 1
        if passes in _TIMED_CALLS or (passes > _TIMED_EVERY and passes % _TIMED_EVERY == 1):
            timing = internals.ddp_timers(wrapper)
            if seconds := timing.get("backward_comm_time", 0) / 1e9:
                overlapped = timing.get("backward_compute_comm_overlap_time", 0) / 1e9
                size = timing.get("total_parameter_size_bytes", 0)
                fact = AllReduceTiming(time=now(), seconds=seconds, overlapped=overlapped, gradient_bytes=size)
                self._recorder.add(fact)

    def _buffers_sync(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arrive(args[0].process_group, "buffers")

    def _backward_begins(self, *_: object) -> None:
        # autograd.grad() comes through here too, and reduces nothing.
        in_autograd = (frame for frame in callers(sys._getframe(1)) if frame.f_globals is vars(torch.autograd))
        if self._pending and next(in_autograd).f_code.co_name == "backward":
            pending, self._pending = self._pending, {}
            self._sync.passes.update(pending.keys())
            if group := next(iter(pending.values()))():
                self._arrive(group, "gradients")
