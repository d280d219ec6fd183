"""All of NVML, behind one adapter. A counter that a card lacks reads None, never 0."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import pynvml

from gpuwatch.recording.facts import Driver, NvmlDevice

MIB = 2**20


Problem = Literal["missing", "mismatch", "other"]
_MISMATCH = "the NVIDIA driver and its library are of different versions, which a reboot cures"
_PROBLEMS: dict[object, tuple[Problem, str]] = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: ("missing", "no NVIDIA driver was found"),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: ("missing", "no NVIDIA driver was found"),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: ("mismatch", _MISMATCH),
}
# CUDA 14 drops the older name, and drivers before 535 lack the newer one.
_CLOCK_REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")


class NvmlUnavailableError(Exception):
    def __init__(self, error: Exception) -> None:
        other: tuple[Problem, str] = "other", f"it could not start: {error}"
        self.problem, why = _PROBLEMS.get(getattr(error, "value", None), other)
        super().__init__(why)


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
        self._last_use: dict[int, int] = {}
        self._gpm_samples: dict[int, list[Any]] = {}
        try:
            pynvml.nvmlInit()
            count = pynvml.nvmlDeviceGetCount()
        except Exception as error:
            raise NvmlUnavailableError(error) from None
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
            ask(card, "throttling", _clock_reasons),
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
        """Bytes held by PID, which are None on Windows."""
        listed = self._ask(card, "processes", lambda handle: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        if listed is None:
            return None
        held: dict[int, list[int | None]] = {}
        for process in listed:
            held.setdefault(process.pid, []).append(process.usedGpuMemory)
        return held

    def graphics_pids(self, card: int) -> set[int]:
        """Desktop programs. On Windows each of them is listed as a compute process too."""
        listed = _or_none(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handles[card]))
        return {process.pid for process in listed or ()}

    def process_name(self, pid: int) -> str:
        return _or_none(lambda: pynvml.nvmlSystemGetProcessName(pid)) or ""

    def use_by_process(self, card: int) -> dict[int, float] | None:
        """The percent of the time since the last call in which each PID ran kernels. One that ran none is left out."""

        def read(handle: Any) -> dict[int, float]:
            try:
                samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._last_use.get(card, 0))
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                    raise
                return {}
            percents = defaultdict(list)
            for sample in samples:
                self._last_use[card] = max(self._last_use.get(card, 0), sample.timeStamp)
                if sample.smUtil <= 100:
                    percents[sample.pid].append(sample.smUtil)
            return {pid: sum(each) / len(each) for pid, each in percents.items()}

        return self._ask(card, "use by process", read)

    def _open(self, index: int) -> NvmlDevice | None:
        self._handles[index] = self._ask(index, f"card {index}", lambda _: pynvml.nvmlDeviceGetHandleByIndex(index))
        uuid = self._handles[index] is not None and self._ask(index, "UUID", pynvml.nvmlDeviceGetUUID)
        if not uuid:
            return None
        mig = _or_none(lambda: pynvml.nvmlDeviceGetMigMode(self._handles[index])[0]) == pynvml.NVML_DEVICE_MIG_ENABLE
        return NvmlDevice(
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
        except Exception as error:
            if getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_FOUND:  # nothing new since the last call
                return None
            lacking = _is_lacking(error) or counter in ("SM activity", "use by process")
            if lacking:
                self._unsupported.add((card, counter))
            if counter not in self._reported:
                self._reported.add(counter)
                self._missing(counter, str(error), not lacking)
            return None


def _or_none(read: Callable[[], Any]) -> Any:
    """For details that many drivers lack, and that no report misses."""
    try:
        return read()
    except Exception:
        return None


def _clock_reasons(handle: Any) -> int:
    newer, older = _CLOCK_REASONS
    try:
        return getattr(pynvml, newer)(handle)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        return getattr(pynvml, older)(handle)


def _is_lacking(error: Any) -> bool:
    """pynvml raises other errors than its own where it does not fit the driver, as for a name that it cannot decode."""
    return not isinstance(error, pynvml.NVMLError) or error.value in (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    )


def _memory(handle: Any) -> Any:
    """Version 1 counts the driver's reserve as used, so it serves only where the driver has no other."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except Exception as error:
        if not _is_lacking(error):
            raise
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
