"""Samples the machine's GPUs on a thread of its own, so that an NVML call that hangs blocks nothing else."""

import contextlib
import math
import os
import time
from pathlib import Path
from typing import Literal

import psutil

from gpuwatch.capture.core.clock import now
from gpuwatch.capture.core.recorder import Recorder
from gpuwatch.capture.nvml.adapter import Nvml, NvmlUnavailableError
from gpuwatch.recording import folder, sources
from gpuwatch.recording.facts import GpuProcess, GpuProcessList, Missing, NoDriver, NvmlDevice
from gpuwatch.recording.format import UNKNOWN_REASONS

_EARLY_PERIOD, _EARLY_SECONDS, _PERIOD = 0.25, 10.0, 0.75
_ABANDONED_SECONDS, _AFTERWARDS_SECONDS = 5.0, 1.0
_MEMORY_STEP = 1 << 30


class NvmlSampler:
    """When several processes of a run can see a GPU, only the first to claim it reads it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._claimed: dict[int, str] = {}
        self._processes: dict[int, object] = {}
        self._shared: dict[int, bool] = {}
        self._warned = False
        recorder.spawn(sources.NVML, self._run)

    def wait_beside_other_processes(self) -> None:
        """Samples a little longer after the job has ended, to measure the other processes on a shared GPU."""
        if any(self._shared.values()):
            time.sleep(_AFTERWARDS_SECONDS)

    def _run(self) -> None:
        recorder = self._recorder
        try:
            nvml = Nvml(self._missing)
        except NvmlUnavailableError as error:
            recorder.add(Missing(what=sources.NVML, why=str(error)))
            recorder.add(NoDriver(gpus_on_bus=_count_gpus_on_bus(), problem=error.problem))
            return
        for fact in (nvml.driver, *nvml.gpus):
            recorder.add(fact)
        try:
            self._read(nvml)
            while recorder.sleep(_EARLY_PERIOD if now() - recorder.process.started < _EARLY_SECONDS else _PERIOD):
                self._read(nvml)
            for gpu in self._claimed:
                self._read_samples(nvml, gpu)
        finally:
            for name in self._claimed.values():
                folder.release(recorder.run, name)
            nvml.close()

    def _read(self, nvml: Nvml) -> None:
        for gpu in filter(self._claim, nvml.gpus):
            *values, reasons, sm_activity = nvml.counters(gpu.id)
            percent, memory, power, clock, sm_activity = (math.nan if v is None else v for v in (*values, sm_activity))
            reasons = UNKNOWN_REASONS if reasons is None else int(reasons) & 0x7FFF
            row = now(), gpu.id, percent, memory, power, clock, reasons, sm_activity
            self._recorder.rows["readings"].append(row)
            self._read_samples(nvml, gpu.id)
            self._read_processes(nvml, gpu.id)

    def _claim(self, gpu: NvmlDevice) -> bool:
        run, name = self._recorder.run, f"card-{folder.file_name(gpu.uuid)}"
        with contextlib.suppress(OSError):  # the writer reports trouble with the folder
            if gpu.id in self._claimed:
                folder.refresh(run, name)
            elif folder.claim(run, name) or folder.take_over(run, name, _ABANDONED_SECONDS):
                self._claimed[gpu.id] = name
        return gpu.id in self._claimed

    def _read_samples(self, nvml: Nvml, gpu: int) -> None:
        drift = now() - time.time()
        for stamp, percent in nvml.samples(gpu):
            if stamp + drift >= self._recorder.process.started:
                self._recorder.rows["utilization"].append((stamp + drift, gpu, percent))

    def _read_processes(self, nvml: Nvml, gpu: int) -> None:
        held = nvml.processes(gpu)
        if held is None:
            return
        pairs = [(pid, memory) for pid, memories in held.items() for memory in memories]
        coarse = sorted((pid, (memory or 0) // _MEMORY_STEP) for pid, memory in pairs)
        if coarse != self._processes.get(gpu):
            self._processes[gpu] = coarse
            desktop = nvml.graphics_pids(gpu)
            processes = [
                GpuProcess(pid, memory, _descends_from_this_process(pid), _kind(nvml.process_name(pid), pid in desktop))
                for pid, memory in pairs
            ]
            others = [each for each in processes if not each.ours and each.kind == "compute"]
            self._shared[gpu] = self._shared.get(gpu, False) or (bool(others) and len(processes) > 1)
            self._recorder.add(GpuProcessList(time=now(), nvml_index=gpu, processes=processes))
        # With one process, the GPU's own utilization says the same.
        if len(held) > 1 and (use := nvml.use_by_process(gpu)) is not None:
            self._recorder.rows["use_by_process"].extend((now(), gpu, pid, round(use.get(pid, 0))) for pid in held)

    def _missing(self, counter: str, why: str, is_fault: bool) -> None:
        if is_fault and not self._warned:
            self._warned = True
            self._recorder.fail(f"NVML's {counter}", why)
        else:
            self._recorder.add(Missing(what=f"NVML's {counter}", why=why))


def _kind(name: str, uses_graphics: bool) -> Literal["compute", "desktop", "mps-server"]:
    return "mps-server" if "nvidia-cuda-mps" in name else "desktop" if uses_graphics else "compute"


def _descends_from_this_process(pid: int) -> bool | None:
    try:
        return os.getpid() in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
    except psutil.Error:
        return None


def _count_gpus_on_bus() -> int:
    """Counts NVIDIA's PCI devices, which Linux lists even without a driver."""
    devices = Path("/sys/bus/pci/devices").glob("*")
    return sum((each / "vendor").read_text()[:6] + (each / "class").read_text()[:4] == "0x10de0x03" for each in devices)
