"""Streams and events. Every operation has finished when it returns, so there is never anything to wait for."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Any

import torch

from . import driver
from .errors import unsupported
from .frames import hidden
from .patching import do_nothing, replace

_CUDA = 1  # c10::DeviceType::CUDA
_DEFAULT_STREAM = 0

_stream_ids = itertools.count(_DEFAULT_STREAM + 1)

# Subclassing these lets torch's C++ accept the stand-ins as arguments.
_RealStream: Any = torch._C.Stream
_RealEvent: Any = torch._C.Event


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.stream_ids: dict[int, int] = {}
        self.entered: list[tuple[int, Stream]] = []


_thread = _ThreadState()


class Stream(_RealStream):
    @hidden
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Any:
        index = driver.resolve(identity.get("device_index", "cuda" if device is None else device))
        if index == driver.HOST:
            return _RealStream(device)
        stream_id = identity["stream_id"] if "stream_id" in identity else next(_stream_ids)
        stream = super().__new__(cls, stream_id=stream_id, device_index=driver.ensure_context(index), device_type=_CUDA)
        stream.priority, stream.cuda_stream = priority, stream_id
        return stream

    __init__ = do_nothing

    def __enter__(self) -> Stream:
        _thread.entered.append((driver.current_device(), current(self.device_index)))
        select(self)
        return self

    def __exit__(self, *exception: object) -> None:
        device, stream = _thread.entered.pop()
        select(stream)
        driver.restore_device(device)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        pass

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event(_RealEvent):
    """torch.cuda.Event. Its times are the CPU's."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def __init__(self, enable_timing: bool = False, *flags: bool, **named_flags: bool) -> None:
        self._enable_timing = enable_timing
        self._recorded_at: float | None = None
        self._device: torch.device | None = None

    @property
    def device(self) -> torch.device | None:
        return self._device

    @hidden
    def record(self, stream: Stream | None = None) -> None:
        self._device = (stream or current(driver.current_device())).device
        self._recorded_at = time.perf_counter()

    @hidden
    def elapsed_time(self, end_event: Event) -> float:
        if not (self._enable_timing and end_event._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Stream | None = None) -> None:
        pass

    @hidden
    def ipc_handle(self) -> bytes:
        raise unsupported("Sharing a CUDA event between processes")


class _AnyEvent(type(_RealEvent)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealEvent)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, _RealEvent)


class AcceleratorEvent(Event, metaclass=_AnyEvent):
    """torch.Event, which takes a device first and is a base class of torch.cuda.Event."""

    def __init__(self, device: Any = None, *, enable_timing: bool = False, **flags: bool) -> None:
        super().__init__(enable_timing)


def _current_identity(index: int) -> tuple[int, int, int]:
    index = driver.current_device() if index < 0 else index
    return _thread.stream_ids.get(index, _DEFAULT_STREAM), index, _CUDA


def current(index: int) -> Stream:
    stream_id, index, _ = _current_identity(index)
    return Stream(stream_id=stream_id, device_index=index)


def _select_by_identity(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    driver.exchange_device(device_index)
    _thread.stream_ids[device_index] = stream_id


def select(stream: Stream) -> None:
    _select_by_identity(stream.stream_id, stream.device_index)


def install() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    vars(torch).update(Stream=Stream, Event=AcceleratorEvent)
    replace(
        torch._C,
        _cuda_getCurrentStream=_current_identity,
        _cuda_getDefaultStream=lambda index: (_DEFAULT_STREAM, *_current_identity(index)[1:]),
        _cuda_setStream=_select_by_identity,
        _accelerator_getStream=current,
        _accelerator_setStream=select,
    )
