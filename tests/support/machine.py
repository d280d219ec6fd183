"""Stand-ins for machines that the simulated GPUs do not cover: other answers from NVML, and other numbers of cores."""

import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

MIB = 2**20


@dataclass
class NvmlDevice:
    """`device` is the simulated GPU that it stands for. A function in `errors` raises that NVML code or exception."""

    device: int
    name: str = "Test GPU"
    percent: int = 0
    memory: int = 530  # MiB
    total: int = 80_000
    watts: int = 355
    clock: int = 1980
    top_clock: int = 1980
    reasons: int = 0
    sm_activity: float | None = None
    processes: list = field(default_factory=list)  # (pid, MiB)
    desktop: list = field(default_factory=list)  # the PIDs of those that draw graphics
    names: dict = field(default_factory=dict)  # of programs, by PID
    use: dict | None = None  # percent by PID; None if the driver keeps no such account
    errors: dict = field(default_factory=dict)  # by the function's name
    mig: bool = False


@dataclass
class Machine:
    """What a test wants to be different from the machine that it runs on."""

    gpus: list | None = None  # NVML's; by default the real library answers, which may be the simulated one
    nvml_error: int | None = None  # with which nvmlInit fails
    driver_cuda: int = 13000
    torch_cuda: str | None = None
    cores: int | None = None
    quota: float | None = None

    def install(self):
        import torch

        from gpuwatch.capture.core import cgroups

        torch.version.cuda = self.torch_cuda or torch.version.cuda
        cgroups.cpu_quota = lambda: self.quota
        if self.cores:
            os.sched_getaffinity = lambda pid: set(range(self.cores))
        if self.gpus is not None or self.nvml_error:
            self.install_nvml()

    def install_nvml(self):
        gpus, started = self.gpus or [], time.time()

        def samples(gpu, kind, since):
            stamps = [started + 0.2 * n for n in range(1, int((time.time() - started) / 0.2) + 1)]
            fresh = [stamp for stamp in stamps if int(stamp * 1e6) > since]
            if not fresh:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return 1, [sample(stamp, gpu.percent) for stamp in fresh]

        def use_by_process(gpu, since):
            if gpu.use is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return [SimpleNamespace(pid=pid, smUtil=use, timeStamp=since + 1) for pid, use in gpu.use.items()]

        def metrics(query):
            query.metrics[0].value = gpus[0].sm_activity
            return query

        def start():
            if self.nvml_error:
                raise pynvml.NVMLError(self.nvml_error)

        answers = {
            "nvmlInit": start,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.65",
            "nvmlSystemGetCudaDriverVersion": lambda: self.driver_cuda,
            "nvmlDeviceGetCount": lambda: len(gpus),
            "nvmlDeviceGetHandleByIndex": gpus.__getitem__,
            "nvmlDeviceGetUUID": lambda gpu: f"GPU-5117ed00-0000-0000-0000-00000000000{gpu.device}",
            "nvmlDeviceGetName": lambda gpu: gpu.name,
            "nvmlDeviceGetMigMode": lambda gpu: [int(gpu.mig)] * 2,
            "nvmlDeviceGetMemoryInfo": lambda gpu, version=None: SimpleNamespace(
                total=gpu.total * MIB, used=(gpu.memory + 615 * (version is None)) * MIB
            ),
            "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu.percent),
            "nvmlDeviceGetSamples": samples,
            "nvmlDeviceGetPowerUsage": lambda gpu: gpu.watts * 1000,
            "nvmlDeviceGetClockInfo": lambda gpu, kind: gpu.clock,
            "nvmlDeviceGetMaxClockInfo": lambda gpu, kind: gpu.top_clock,
            "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: gpu.reasons,
            "nvmlDeviceGetCurrentClocksThrottleReasons": lambda gpu: gpu.reasons,
            "nvmlDeviceGetGraphicsRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.desktop],
            "nvmlSystemGetProcessName": lambda pid: gpus[0].names.get(pid, "python"),
            "nvmlDeviceGetProcessUtilization": use_by_process,
            "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [
                SimpleNamespace(pid=pid, usedGpuMemory=size and size * MIB) for pid, size in gpu.processes
            ],
            "nvmlGpmQueryDeviceSupport": lambda gpu: SimpleNamespace(isSupportedDevice=gpu.sm_activity is not None),
            "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
            "nvmlGpmSampleFree": lambda sample: None,
            "nvmlGpmSampleGet": lambda gpu, sample: sample,
            "nvmlGpmMetricsGet": metrics,
        }
        for name, answer in answers.items():
            assert hasattr(pynvml, name)
            setattr(pynvml, name, _failing_on_request(name, answer))


NO_DRIVER = Machine(nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


def sample(stamp, percent):
    made = pynvml.c_nvmlSample_t(timeStamp=int(stamp * 1e6))
    made.sampleValue.uiVal = percent
    return made


def _failing_on_request(name, answer):
    def call(*args, **kwargs):
        error = getattr(args[0], "errors", {}).get(name) if args else None
        if error == "hang":
            time.sleep(3600)
        if error:
            raise pynvml.NVMLError(error) if isinstance(error, int) else error
        return answer(*args, **kwargs)

    return call
