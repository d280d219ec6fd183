"""All of NVML, behind one adapter. A counter that a card lacks reads None, never 0."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from gpuwatch.recording.facts import Card, Driver

MIB = 2**20


class NvmlUnavailableError(Exception):
    pass


class Counters(NamedTuple):
    percent: float | None
    memory: float | None  # MiB
    power: float | None  # watts
    clock: float | None  # MHz
    reasons: int | None
    sm_activity: float | None  # percent


class Nvml:
    """`missing` is told once of each counter that cannot be read, and whether that is a fault."""

    def __init__(self, missing: Callable[[str, str, bool], None]) -> None:
        self._missing = missing
        self._reported: set[str] = set()
        self._unsupported: set[tuple[int, str]] = set()
        self._handles: dict[int, Any] = {}
        self._last_sample: dict[int, int] = {}
        self._gpm_samples: dict[int, list[Any]] = {}
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            no_driver = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
            raise NvmlUnavailableError("no NVIDIA driver was found" if no_driver else str(error)) from None
        self.driver = Driver(
            version=self._ask(-1, "the driver's version", lambda _: pynvml.nvmlSystemGetDriverVersion()),
            cuda=self._ask(-1, "the driver's CUDA version", lambda _: pynvml.nvmlSystemGetCudaDriverVersion()),
        )
        self.cards = [card for index in range(count) if (card := self._open(index))]

    def close(self) -> None:
        for samples in self._gpm_samples.values():
            for sample in samples:
                pynvml.nvmlGpmSampleFree(sample)
        pynvml.nvmlShutdown()

    def counters(self, card: int) -> Counters:
        ask = self._ask
        return Counters(
            ask(card, "utilization", lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            ask(card, "memory", lambda handle: _memory(handle).used / MIB),
            ask(card, "power", lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            ask(card, "clocks", lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)),
            ask(card, "throttling", pynvml.nvmlDeviceGetCurrentClocksThrottleReasons),
            ask(card, "SM activity", lambda handle: self._sm_activity(card, handle)),
        )

    def samples(self, card: int) -> list[tuple[float, int]]:
        """The driver's own utilization samples since the last call: (wall time, percent). They do not alias."""

        def read(handle: Any) -> list[Any]:
            return pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since)[1]

        since = self._last_sample.get(card, 0)
        stamped = ((each.timeStamp, each.sampleValue.uiVal) for each in self._ask(card, "driver samples", read) or ())
        fresh = sorted((stamp, percent) for stamp, percent in stamped if stamp > since and percent <= 100)
        if fresh:
            self._last_sample[card] = fresh[-1][0]
        return [(stamp / 1e6, percent) for stamp, percent in fresh]

    def processes(self, card: int) -> dict[int, list[int | None]] | None:
        """Bytes held by PID; None on Windows. Display servers are graphics processes and are not listed."""
        listed = self._ask(card, "processes", pynvml.nvmlDeviceGetComputeRunningProcesses)
        if listed is None:
            return None
        held: dict[int, list[int | None]] = {}
        for process in listed:
            held.setdefault(process.pid, []).append(process.usedGpuMemory)
        return held

    def _open(self, index: int) -> Card | None:
        self._handles[index] = self._ask(index, f"card {index}", lambda _: pynvml.nvmlDeviceGetHandleByIndex(index))
        uuid = self._handles[index] is not None and self._ask(index, "UUID", pynvml.nvmlDeviceGetUUID)
        if not uuid:
            return None
        try:
            mig = pynvml.nvmlDeviceGetMigMode(self._handles[index])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        except pynvml.NVMLError:
            mig = False
        return Card(
            id=index,
            uuid=uuid,
            name=self._ask(index, "name", pynvml.nvmlDeviceGetName) or "GPU",
            memory=self._ask(index, "memory", lambda handle: _memory(handle).total),
            max_clock=self._ask(
                index, "top clock", lambda h: pynvml.nvmlDeviceGetMaxClockInfo(h, pynvml.NVML_CLOCK_SM)
            ),
            mig=mig,
        )

    def _sm_activity(self, card: int, handle: Any) -> float | None:
        """The mean since the last call."""
        if card not in self._gpm_samples:
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._gpm_samples[card] = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
            pynvml.nvmlGpmSampleGet(handle, self._gpm_samples[card][1])
            return None
        samples = self._gpm_samples[card]
        samples.reverse()
        pynvml.nvmlGpmSampleGet(handle, samples[1])
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = samples
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        metric = pynvml.nvmlGpmMetricsGet(query).metrics[0]
        return metric.value if metric.nvmlReturn == pynvml.NVML_SUCCESS and math.isfinite(metric.value) else None

    def _ask(self, card: int, counter: str, read: Callable[[Any], Any]) -> Any:
        if (card, counter) in self._unsupported:
            return None
        try:
            return read(self._handles.get(card))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:  # nothing new since the last call
                return None
            lacking = _is_lacking(error) or counter == "SM activity"
            if lacking:
                self._unsupported.add((card, counter))
            if counter not in self._reported:
                self._reported.add(counter)
                self._missing(counter, str(error), not lacking)
            return None


def _is_lacking(error: Any) -> bool:
    return error.value in (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    )


def _memory(handle: Any) -> Any:
    """Version 1 counts the driver's reserve as used, so it serves only where the driver has no other."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError as error:
        if not _is_lacking(error):
            raise
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
