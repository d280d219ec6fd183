"""Stand-ins for a machine with cards: NVML's answers, and a queue that is empty or not."""

import functools
import os
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

MIB = 2**20
_work = {}  # for each CUDA index, the (start, end) of all that was launched


def kernel(seconds, device=0):
    """Queues work. Like a launch queue that is full, it blocks while more than a little is outstanding."""
    queued = _work.setdefault(device, [])
    start = max(time.time(), queued[-1][1] if queued else 0)
    queued.append((start, start + seconds))
    time.sleep(max(start - time.time() - 0.03, 0))


def drain(device=0):
    time.sleep(max(_work[device][-1][1] - time.time(), 0))


class Batch:
    """Its copy blocks in C, as a tensor's does, unless it is pinned."""

    def __init__(self, rows):
        self.cuda = functools.partial(time.sleep, 0.05)

    def pin_memory(self):
        self.cuda = lambda non_blocking: None
        return self


def _busy(device, start, end):
    return sum(max(min(b, end) - max(a, start), 0) for a, b in _work.get(device, [])[-400:]) / (end - start)


def _is_empty(device):
    return not _busy(device, time.time(), time.time() + 1e-4)


@dataclass
class Card:
    """`device` is the virtual GPU that it stands for. A counter set to an NVML error code raises it."""

    device: int
    name: str = "Test card"
    percent: int | None = None  # by default, what `kernel` keeps it at
    memory: int = 530  # MiB
    total: int = 80_000
    watts: int = 355
    clock: int = 1980
    reasons: int = 0
    sm_activity: float | None = None
    tenants: list = field(default_factory=list)  # (pid, MiB)
    errors: dict = field(default_factory=dict)  # by the function's name
    mig: bool = False


@dataclass
class Machine:
    cards: list | None = None  # by default, one for each virtual GPU
    nvml: bool = True
    driver_cuda: int = 13000
    torch_cuda: str | None = "13.0"
    bare_queue: bool = False  # a queue with no virtual GPU under it, since those keep torch.compile eager
    ddp_timers: bool = True  # they time gloo, which is slow on a loaded machine
    cores: int | None = None
    quota: float | None = None

    def install(self, gpus):
        import torch

        from gpuwatch.capture import process, queues

        torch.version.cuda = self.torch_cuda
        process.cgroup_cores = lambda: self.quota
        if not self.ddp_timers:
            torch.nn.parallel.DistributedDataParallel._get_ddp_logging_data = lambda wrapper: {}
        if self.cores:
            os.sched_getaffinity = lambda pid: set(range(self.cores))
        if gpus:
            torch.cuda.Stream.query = lambda stream: _is_empty(stream.device_index)
            torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_end = lambda graph: None
            torch.cuda.CUDAGraph.replay = lambda graph: kernel(0.03)
            queues.Driver = lambda: SimpleNamespace(relax_this_thread=lambda: None, is_capturing=lambda stream: False)
        elif self.bare_queue:
            _attach_bare_queue()
        self.install_nvml(gpus)

    def install_nvml(self, gpus=0):
        cards = [Card(index) for index in range(gpus)] if self.cards is None else self.cards
        started = time.time()

        def percent(card, end):
            return round(100 * _busy(card.device, end - 0.2, end)) if card.percent is None else card.percent

        def samples(card, kind, since):
            stamps = [started + 0.2 * n for n in range(1, int((time.time() - started) / 0.2) + 1)]
            fresh = [stamp for stamp in stamps if int(stamp * 1e6) > since]
            if not fresh:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return 1, [sample(stamp, percent(card, stamp)) for stamp in fresh]

        def metrics(query):
            query.metrics[0].value = cards[0].sm_activity
            return query

        def start():
            if not self.nvml:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        answers = {
            "nvmlInit": start,
            "nvmlShutdown": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.65",
            "nvmlSystemGetCudaDriverVersion": lambda: self.driver_cuda,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": cards.__getitem__,
            "nvmlDeviceGetUUID": lambda card: f"GPU-virtual-{card.device}",
            "nvmlDeviceGetName": lambda card: card.name,
            "nvmlDeviceGetMigMode": lambda card: [int(card.mig)] * 2,
            "nvmlDeviceGetMemoryInfo": lambda card, version=None: SimpleNamespace(
                total=card.total * MIB, used=(card.memory + 615 * (version is None)) * MIB
            ),
            "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=percent(card, time.time())),
            "nvmlDeviceGetSamples": samples,
            "nvmlDeviceGetPowerUsage": lambda card: card.watts * 1000,
            "nvmlDeviceGetClockInfo": lambda card, kind: card.clock,
            "nvmlDeviceGetMaxClockInfo": lambda card, kind: 1980,
            "nvmlDeviceGetCurrentClocksThrottleReasons": lambda card: card.reasons,
            "nvmlDeviceGetComputeRunningProcesses": lambda card: [
                SimpleNamespace(pid=pid, usedGpuMemory=size and size * MIB) for pid, size in card.tenants
            ],
            "nvmlGpmQueryDeviceSupport": lambda card: SimpleNamespace(isSupportedDevice=card.sm_activity is not None),
            "nvmlGpmSampleAlloc": pynvml.c_nvmlGpmSample_t,
            "nvmlGpmSampleFree": lambda sample: None,
            "nvmlGpmSampleGet": lambda card, sample: sample,
            "nvmlGpmMetricsGet": metrics,
        }
        for name, answer in answers.items():
            assert hasattr(pynvml, name)
            setattr(pynvml, name, _failing_on_request(name, answer))


def _attach_bare_queue():
    from gpuwatch.capture.devices import Devices
    from gpuwatch.capture.mask import Mask
    from gpuwatch.capture.queues import Queues

    Devices.find_contexts = lambda devices, blame=None: devices.context_made(0, -1)
    Devices._poll_memory = Queues.note_current_streams = lambda self: None
    Mask._note_read = lambda mask, stack: None  # a CUDA build would find no driver
    Queues._is_empty = lambda queues, index: _is_empty(index)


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
            raise pynvml.NVMLError(error)
        return answer(*args, **kwargs)

    return call
