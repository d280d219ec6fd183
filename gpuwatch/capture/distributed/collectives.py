"""Records when this rank arrives at each collective. It adds no communication of its own."""

import functools
import sys
import threading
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
from gpuwatch.capture.cuda.stream_poller import StreamPoller
from gpuwatch.capture.distributed.collective_times import CollectiveTimer
from gpuwatch.capture.distributed.gradient_sync import GradientSync
from gpuwatch.capture.modules.parallel_wrappers import WrapperRecord, Wrappers, ranks_of
from gpuwatch.capture.torch_access.patching import watch_calls
from gpuwatch.capture.torch_access.tensor_info import bytes_of, named_tensors
from gpuwatch.recording import sources
from gpuwatch.recording.facts import COLLECTIVE, Rank, Series

_MOST_UNFINISHED = 4096


class Collectives:
    def __init__(
        self,
        recorder: Recorder,
        wrappers: Wrappers,
        sync: GradientSync,
        queues: StreamPoller | None,
        on_join: Callable[[], None],
    ) -> None:
        self._recorder, self._stacks = recorder, recorder.stacks
        self._wrappers, self._sync, self._on_join = wrappers, sync, on_join
        self._counters: dict[tuple[str, str], EventCounter] = {}
        self._pending: dict[WrapperRecord, Any] = {}  # the DDPs that sync in the next backward pass, and their groups
        self._attached = False
        self._queues = queues
        self._timer: CollectiveTimer | None = None
        self._timings: dict[int, Any] = {}  # of the call that each thread is in
        self._unfinished: dict[int, tuple[str, str, str, int]] = {}  # asynchronous collectives, by the id of their Work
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
        watch(*internals.DDP_PRE_FORWARD.slot, before=self._forward_begins)
        if world == 1:
            return
        watch(*internals.DDP_SYNC_BUFFERS.slot, before=self._buffers_sync)
        watch(*internals.BACKWARD_STARTS.slot, after=self._backward_begins)
        for name in (*internals.COLLECTIVES, *internals.POINT_TO_POINT):
            if hasattr(dist.ProcessGroup, name):
                watch(dist.ProcessGroup, name, functools.partial(self._collective, name.strip("_")), self._launched)
        if self._queues:
            self._timer = self._recorder.guard(sources.COLLECTIVE_TIMES, CollectiveTimer)(self._recorder, self._queues)
            watch(dist.Work, "wait", self._wait_begins, self._launched)
        self._on_join()

    def _arrive(self, group: Any, operation: str) -> Series:
        key = group.group_name, operation
        if key not in self._counters:
            label, stack, ranks = f"{operation} {group.group_name}", self._stacks.here(), ranks_of(group)
            self._counters[key] = self._recorder.counters.new(kind=COLLECTIVE, label=label, stack=stack, ranks=ranks)
        self._counters[key].count()
        return self._counters[key].fact

    def _collective(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name in internals.POINT_TO_POINT:
            self._sync.exchanged(sys.maxsize, reduces=True)
        else:
            series, tensors = self._arrive(args[0], name), [tensor for _, tensor in named_tensors(args[1:3])]
            self._sync.exchanged(bytes_of(tensors), reduces="reduce" in name)
            if tensors and tensors[0].is_cuda:
                self._begin_timing((name, args[0].group_name, series.ranks, tensors[0].device.index))

    def _wait_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if collective := self._unfinished.pop(id(args[0]), None):
            operation, group, ranks, device = collective
            self._begin_timing((operation, f"{group}, waited for", ranks, device))

    def _begin_timing(self, collective: tuple[str, str, str, int]) -> None:
        if self._timer:
            self._timings[threading.get_ident()] = collective, self._timer.begin(*collective)

    def _launched(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> None:
        collective, timing = self._timings.pop(threading.get_ident(), (None, None))
        if timing and self._timer:
            self._timer.end(timing)
        if collective and isinstance(result, dist.Work):
            if len(self._unfinished) >= _MOST_UNFINISHED:
                self._unfinished.clear()
            self._unfinished[id(result)] = collective

    def _forward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper = args[0]
        record = self._wrappers.of(wrapper)
        self._wrappers.count_call(record)
        if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
            self._pending[record] = weakref.ref(wrapper.process_group)

    def _buffers_sync(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._arrive(args[0].process_group, "buffers")

    def _backward_begins(self, args: tuple[Any, ...], *_: object) -> None:
        # autograd.grad() comes through here too, and reduces nothing.
        in_autograd = (frame for frame in callers(sys._getframe(1)) if frame.f_globals is vars(torch.autograd))
        if self._pending and next(in_autograd).f_code.co_name == "backward":
            pending, self._pending = self._pending, {}
            self._sync.passes.update(pending.keys())
            if group := next(iter(pending.values()))():
                ranks = self._arrive(group, "gradients").ranks
                if self._timer and isinstance(root := args[0][0], torch.Tensor):
                    self._recorder.guard(sources.COLLECTIVE_TIMES, self._timer.time_end_of_backward)(group, ranks, root)
