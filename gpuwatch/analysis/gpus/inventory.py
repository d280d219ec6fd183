"""Matches each process's CUDA devices to the physical GPUs, by UUID."""

from collections import defaultdict

from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.gpus.other_processes import find_other_processes
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.device_mask import VISIBLE_DEVICES, virtual_uuid, visible_gpus
from gpuwatch.recording.facts import CudaDevice, MaskChange, MaskRead, NvmlDevice


class GpuInventory:
    def __init__(self, job: Job) -> None:
        self._gpus: dict[tuple[str, str], Gpu] = {}
        self._on_host: dict[str, list[Gpu]] = defaultdict(list)
        self._visible: dict[Process, dict[int, Gpu]] = {}
        self._readers: dict[str, list[Process]] = defaultdict(list)
        for each in job.all_processes:
            self._readers[each.host] += [each] if each.facts.all(NvmlDevice) else []
            for index in range(each.info.virtual_gpus):
                self._add_nvml_device(each, NvmlDevice(id=index, uuid=virtual_uuid(index), name="Virtual GPU"))
            for device in each.facts.all(NvmlDevice):
                self._add_nvml_device(each, device).read_by.append((each, device.id))
        for process in job.processes or job.launchers:
            self._visible[process] = self._devices_of(process)
            for index, gpu in self._visible[process].items():
                gpu.seen_by[process] = index
        by_host, pids = defaultdict(list), defaultdict(set)
        for gpu in self._gpus.values():
            by_host[gpu.host].append(gpu)
        for script in job.scripts:
            pids[script.host].add(script.info.pid)
        for host, gpus in by_host.items():
            _number(gpus)
            for gpu in gpus:
                gpu.several_hosts = len(by_host) > 1
                gpu.others, gpu.others_work = find_other_processes(gpu, pids[host], job.seconds)
        hosts = list(dict.fromkeys(process.host for process in job.processes + job.all_processes))
        order = {host: position for position, host in enumerate(hosts)}
        self.gpus = sorted(
            self._gpus.values(), key=lambda g: (order[g.host], g.hidden, g.card_index if g.hidden else g.number)
        )

    def visible(self, process: Process) -> dict[int, Gpu]:
        """By the process's own CUDA index."""
        return self._visible.get(process, {})

    def used(self, process: Process) -> list[Gpu]:
        return [gpu for gpu in self.visible(process).values() if process in gpu.processes]

    def host_gpus(self, host: str) -> list[Gpu]:
        """The GPUs that NVML lists, in nvidia-smi's order."""
        return self._on_host.get(host, [])

    def expected(self, process: Process) -> list[Gpu]:
        """What the process's CUDA_VISIBLE_DEVICES selects, if CUDA numbers the GPUs as nvidia-smi does."""
        return select_gpus(mask_of(process), self._nvml_gpus_for(process))

    def _nvml_gpus_for(self, process: Process) -> list[Gpu]:
        """Slurm may show each task only its own GPUs, and NVML then numbers them from 0 in every task."""
        task = process.info.environment.get("SLURM_PROCID")
        readers = [each for each in self._readers[process.host] if each.info.environment.get("SLURM_PROCID") == task]
        reader = process if process.facts.all(NvmlDevice) else readers[0] if readers else None
        devices = reader.facts.all(NvmlDevice) if reader else []
        return [self._gpus[process.host, device.uuid] for device in devices] or self.host_gpus(process.host)

    def _add_nvml_device(self, reader: Process, device: NvmlDevice) -> Gpu:
        key = reader.host, device.uuid
        if key not in self._gpus:
            self._gpus[key] = Gpu(*key, device.name, device.memory, device.id, device.max_clock, device.mig)
            self._on_host[reader.host].append(self._gpus[key])
        return self._gpus[key]

    def _devices_of(self, process: Process) -> dict[int, Gpu]:
        devices = {}
        for device in process.facts.by_id(CudaDevice).values():
            unread = Gpu(process.host, device.uuid, device.name, device.memory)
            gpu = devices[device.id] = self._gpus.setdefault((process.host, device.uuid), unread)
            gpu.memory = gpu.memory or device.memory
        return devices or dict(enumerate(self.expected(process)))


def mask_of(process: Process) -> str | None:
    known = process.facts.last(MaskRead) or process.facts.last(MaskChange)
    return known.mask if known else process.info.environment.get(VISIBLE_DEVICES)


def select_gpus(mask: str | None, gpus: list[Gpu]) -> list[Gpu]:
    return [gpus[position] for position in visible_gpus(mask, [gpu.uuid for gpu in gpus])]


def _number(gpus: list[Gpu]) -> None:
    visible = [gpu for gpu in gpus if not gpu.hidden]
    pairs = {(index, gpu.uuid) for gpu in visible for index in gpu.seen_by.values()}
    agreed = len(pairs) == len(visible) == len({index for index, _ in pairs})
    indices_differ = len({gpu.card_index for gpu in visible} - {None}) == len(visible)
    for order, gpu in enumerate(sorted(visible, key=lambda gpu: min(p.rank or 0 for p in gpu.seen_by))):
        gpu.number = next(iter(gpu.seen_by.values())) if agreed else gpu.card_index if indices_differ else order
