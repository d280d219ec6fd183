"""Holds every call to NVML. A counter that a GPU lacks reads None, never 0."""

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
    """Calls `missing` once for each counter that cannot be read, with the reason and whether it is a fault."""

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
        self.gpus = [gpu for index in range(count) if (gpu := self._open(index))]

    def close(self) -> None:
        for samples in self._gpm_samples.values():
            for sample in samples:
                pynvml.nvmlGpmSampleFree(sample)
        pynvml.nvmlShutdown()

    def counters(self, gpu: int) -> Counters:
        ask = self._ask
        return Counters(
            ask(gpu, "utilization", lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            ask(gpu, "memory", lambda handle: _memory(handle).used / MIB),
            ask(gpu, "power", lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            ask(gpu, "clocks", lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)),
            ask(gpu, "throttling", _clock_reasons),
            ask(gpu, "SM activity", lambda handle: self._sm_activity(gpu, handle)),
        )

    def samples(self, gpu: int) -> list[tuple[float, int]]:
        """Returns the driver's utilization samples since the last call, as (time, percent). They leave no gaps."""

        def read(handle: Any) -> list[Any]:
            return pynvml.nvmlDeviceGetSamples(handle, pynvml.NVML_GPU_UTILIZATION_SAMPLES, since)[1]

        since = self._last_sample.get(gpu, 0)
        stamped = ((each.timeStamp, each.sampleValue.uiVal) for each in self._ask(gpu, "driver samples", read) or ())
        fresh = sorted((stamp, percent) for stamp, percent in stamped if stamp > since and percent <= 100)
        if fresh:
            self._last_sample[gpu] = fresh[-1][0]
        return [(stamp / 1e6, percent) for stamp, percent in fresh]

    def processes(self, gpu: int) -> dict[int, list[int | None]] | None:
        """Returns the bytes that each PID holds. On Windows the sizes are None."""
        listed = self._ask(gpu, "processes", lambda handle: pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
        if listed is None:
            return None
        held: dict[int, list[int | None]] = {}
        for process in listed:
            held.setdefault(process.pid, []).append(process.usedGpuMemory)
        return held

    def graphics_pids(self, gpu: int) -> set[int]:
        """Desktop programs. On Windows each of them is listed as a compute process too."""
        listed = _or_none(lambda: pynvml.nvmlDeviceGetGraphicsRunningProcesses(self._handles[gpu]))
        return {process.pid for process in listed or ()}

    def process_name(self, pid: int) -> str:
        return _or_none(lambda: pynvml.nvmlSystemGetProcessName(pid)) or ""

    def use_by_process(self, gpu: int) -> dict[int, float] | None:
        """The percent of the time since the last call in which each PID ran kernels. One that ran none is left out."""

        def read(handle: Any) -> dict[int, float]:
            try:
                samples = pynvml.nvmlDeviceGetProcessUtilization(handle, self._last_use.get(gpu, 0))
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS):
                    raise
                return {}
            percents = defaultdict(list)
            for sample in samples:
                self._last_use[gpu] = max(self._last_use.get(gpu, 0), sample.timeStamp)
                if sample.smUtil <= 100:
                    percents[sample.pid].append(sample.smUtil)
            return {pid: sum(each) / len(each) for pid, each in percents.items()}

        return self._ask(gpu, "use by process", read)

    def _open(self, index: int) -> NvmlDevice | None:
        self._handles[index] = self._ask(index, f"card {index}", lambda _: pynvml.nvmlDeviceGetHandleByIndex(index))
        uuid = self._handles[index] is not None and self._ask(index, "UUID", pynvml.nvmlDeviceGetUUID)
        if not uuid:
            return None
        mig = _or_none(lambda: pynvml.nvmlDeviceGetMigMode(self._handles[index])[0]) == pynvml.NVML_DEVICE_MIG_ENABLE
        max_clock = self._ask(index, "top clock", lambda h: pynvml.nvmlDeviceGetMaxClockInfo(h, pynvml.NVML_CLOCK_SM))
        return NvmlDevice(
            id=index,
            uuid=uuid,
            name=self._ask(index, "name", pynvml.nvmlDeviceGetName) or "GPU",
            memory=self._ask(index, "memory", lambda handle: _memory(handle).total),
            max_clock=max_clock,
            mig=mig,
        )

    def _sm_activity(self, gpu: int, handle: Any) -> float | None:
        """The mean since the last call."""
        if gpu not in self._gpm_samples:
            if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            self._gpm_samples[gpu] = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]
            pynvml.nvmlGpmSampleGet(handle, self._gpm_samples[gpu][1])
            return None
        samples = self._gpm_samples[gpu]
        samples.reverse()
        pynvml.nvmlGpmSampleGet(handle, samples[1])
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = samples
        query.metrics[0].metricId = pynvml.NVML_GPM_METRIC_SM_UTIL
        metric = pynvml.nvmlGpmMetricsGet(query).metrics[0]
        return metric.value if metric.nvmlReturn == pynvml.NVML_SUCCESS and math.isfinite(metric.value) else None

    def _ask(self, gpu: int, counter: str, read: Callable[[Any], Any]) -> Any:
        if (gpu, counter) in self._unsupported:
            return None
        try:
            return read(self._handles.get(gpu))
        except Exception as error:
            if getattr(error, "value", None) == pynvml.NVML_ERROR_NOT_FOUND:  # nothing new since the last call
                return None
            lacking = _is_lacking(error) or counter in ("SM activity", "use by process")
            if lacking:
                self._unsupported.add((gpu, counter))
            if counter not in self._reported:
                self._reported.add(counter)
                self._missing(counter, str(error), not lacking)
            return None


def _or_none(read: Callable[[], Any]) -> Any:
    """Reads an optional detail that many drivers lack."""
    try:
        return read()
    except Exception:
        return None


def _clock_reasons(handle: Any) -> int:
    """CUDA 14 drops the older name, and drivers before 535 lack the newer one."""
    try:
        return pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    except (AttributeError, pynvml.NVMLError_FunctionNotFound):
        return pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)


def _is_lacking(error: Any) -> bool:
    """An error that is no NVMLError means that pynvml does not fit the driver, as when it cannot decode a name."""
    return not isinstance(error, pynvml.NVMLError) or error.value in (
        pynvml.NVML_ERROR_NOT_SUPPORTED,
        pynvml.NVML_ERROR_NO_PERMISSION,
        pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
        pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    )


def _memory(handle: Any) -> Any:
    """Version 1 counts the driver's reserve as used, so it is only the fallback."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except Exception as error:
        if not _is_lacking(error):
            raise
        return pynvml.nvmlDeviceGetMemoryInfo(handle)
