"""Matches each process's CUDA devices to the physical GPUs, by UUID."""

from collections import defaultdict

from gpuwatch.analysis.gpus.gpu import Gpu
from gpuwatch.analysis.gpus.other_processes import find_other_processes
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.device_mask import MASK_VARIABLE, virtual_uuid, visible_gpus
from gpuwatch.recording.facts import CudaDevice, MaskChange, MaskRead, NvmlDevice


class GpuInventory:
    def __init__(self, job: Job) -> None:
        self._gpus: dict[tuple[str, str], Gpu] = {}
        self._listed: dict[str, list[Gpu]] = defaultdict(list)
        self._visible: dict[Process, dict[int, Gpu]] = {}
        self._readers: dict[str, list[Process]] = defaultdict(list)
        for each in job.all_processes:
            self._readers[each.host] += [each] if each.facts.all(NvmlDevice) else []
            for index in range(each.info.virtual_gpus):
                self._add_nvml_device(each, NvmlDevice(id=index, uuid=virtual_uuid(index), name="Virtual GPU"))
            for nvml_device in each.facts.all(NvmlDevice):
                self._add_nvml_device(each, nvml_device).read_by.append((each, nvml_device.id))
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
        hosts = {
            host: order for order, host in enumerate(dict.fromkeys(p.host for p in job.processes + job.all_processes))
        }
        self.gpus = sorted(
            self._gpus.values(), key=lambda b: (hosts[b.host], b.hidden, b.card_index if b.hidden else b.number)
        )

    def visible(self, process: Process) -> dict[int, Gpu]:
        """By the process's own CUDA index."""
        return self._visible.get(process, {})

    def used(self, process: Process) -> list[Gpu]:
        return [gpu for gpu in self.visible(process).values() if process in gpu.processes]

    def listed(self, host: str) -> list[Gpu]:
        """In nvidia-smi's order."""
        return self._listed.get(host, [])

    def expected(self, process: Process) -> list[Gpu]:
        """What the process's mask selects, if CUDA numbers the GPUs as nvidia-smi does."""
        return select(mask_of(process), self._listed_for(process))

    def _listed_for(self, process: Process) -> list[Gpu]:
        """Slurm may show each task only its own GPUs, and NVML then numbers them from 0 in every task."""
        task = process.info.environment.get("SLURM_PROCID")
        readers = [each for each in self._readers[process.host] if each.info.environment.get("SLURM_PROCID") == task]
        reader = process if process.facts.all(NvmlDevice) else readers[0] if readers else None
        listed = (
            [self._gpus[process.host, nvml_device.uuid] for nvml_device in reader.facts.all(NvmlDevice)]
            if reader
            else []
        )
        return listed or self.listed(process.host)

    def _add_nvml_device(self, reader: Process, nvml_device: NvmlDevice) -> Gpu:
        key = reader.host, nvml_device.uuid
        if key not in self._gpus:
            self._gpus[key] = Gpu(
                reader.host,
                nvml_device.uuid,
                nvml_device.name,
                nvml_device.memory,
                nvml_device.id,
                nvml_device.max_clock,
                nvml_device.mig,
            )
            self._listed[reader.host].append(self._gpus[key])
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
    return known.mask if known else process.info.environment.get(MASK_VARIABLE)


def select(mask: str | None, listed: list[Gpu]) -> list[Gpu]:
    return [listed[position] for position in visible_gpus(mask, [nvml_device.uuid for nvml_device in listed])]


def _number(gpus: list[Gpu]) -> None:
    visible = [gpu for gpu in gpus if not gpu.hidden]
    pairs = {(index, gpu.uuid) for gpu in visible for index in gpu.seen_by.values()}
    agreed = len(pairs) == len(visible) == len({index for index, _ in pairs})
    indices_differ = len({gpu.card_index for gpu in visible} - {None}) == len(visible)
    for order, gpu in enumerate(sorted(visible, key=lambda b: min(p.rank or 0 for p in b.seen_by))):
        gpu.number = next(iter(gpu.seen_by.values())) if agreed else gpu.card_index if indices_differ else order
