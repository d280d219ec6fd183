"""CUDA sees no GPU, or not the ones that the user thinks."""

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Severity
from gpuwatch.analysis.gpus.inventory import mask_of, select_gpus
from gpuwatch.analysis.rules import Family, Finding, Findings, MeasuredRun, Process, Rule, UnusedGpuRule, titles
from gpuwatch.analysis.rules.helpers import crashed_with, ids, without_work
from gpuwatch.analysis.source import syntax
from gpuwatch.analysis.words import at
from gpuwatch.device_mask import VISIBLE_DEVICES
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, CudaDevice, Driver, MaskChange, MaskRead, Missing, NoDriver, Torch

_NEEDS = (sources.DEVICES, sources.CUDA_SETTINGS)
_NO_CUDA_ERRORS = (
    "not compiled with CUDA",
    "no NVIDIA driver",
    "No CUDA GPUs",
    "driver on your system is too old",
    "torch.cuda.is_available() is False",
    "have NCCL built in",
    "only supported with GPUs",
    "_cuda_setDevice",
)


@UnusedGpuRule("cuda-unavailable", Family.SETUP, needs=_NEEDS)
def cuda_unavailable(run: MeasuredRun, process: Process) -> Findings:
    """Cause: no driver, a driver that does not match its libraries, a CPU-only torch, a driver too old for this torch,
    or a `CUDA_VISIBLE_DEVICES` that selects no GPU.
    Proof: NVML's GPUs and CUDA version do not fit torch's build or that variable. It is `info` if there is no GPU.
    Fix: it depends on the cause, and the finding gives it.
    """
    torch, read = process.facts.last(Torch), process.facts.last(MaskRead)
    if torch is None or process.facts.all(CudaDevice) or (read and read.count):
        return
    on_host = [each.facts for each in run.job.all_processes if each.host == process.host]
    driver = next(filter(None, (recording.last(Driver) for recording in on_host)), None)
    no_driver = next(filter(None, (recording.last(NoDriver) for recording in on_host)), None)
    host_gpus, mask = run.inventory.host_gpus(process.host), mask_of(process)
    seen = f"The driver lists {words.count(len(host_gpus), 'GPU')}: {words.listing(gpu.name for gpu in host_gpus)}."
    severity: Severity = "critical"
    location = process.stacks.locate(read.stack) if read else None
    if torch.rocm:
        return
    if no_driver and no_driver.problem == "mismatch":
        title, facts = "CUDA is unavailable: the loaded NVIDIA driver is older or newer than its libraries.", []
        facts.append("That happens when the driver is updated while the machine runs. `nvidia-smi` fails too.")
        fix = "Reboot the machine. Installing the driver again does not help."
    elif no_driver and no_driver.problem == "other":
        if read is None:  # CUDA was not asked, and it may work without NVML
            return
        why = next(
            (each.why for recording in on_host for each in recording.all(Missing) if each.what == sources.NVML), ""
        )
        title, facts = "CUDA is unavailable: the NVIDIA driver is installed, but does not answer.", [f"NVML: {why}."]
        fix = "Run `nvidia-smi` to see the driver's own error. In a container, restart the container."
    elif not host_gpus:
        if no_driver is None and driver is None:
            return
        on_bus = no_driver.gpus_on_bus if no_driver else 0
        severity = "critical" if on_bus else "info"
        title = "CUDA is unavailable: " + ("no NVIDIA driver was found." if no_driver else "the driver lists no GPU.")
        facts = [f"The PCI bus has {words.count(on_bus, 'NVIDIA GPU')}."] if on_bus else []
        if torch.cuda is None:
            facts.append(f"torch {torch.version} is also a build without CUDA.")
        fix = (
            "Install the NVIDIA driver; in a container, start it with `--gpus all`."
            if on_bus
            else "To check a multi-GPU script on this machine, use `gpuwatch run --virtual-gpus 2`."
        )
    elif torch.cuda is None and not run.job.virtual:
        title, facts = f"CUDA is unavailable: torch {torch.version} is a CPU-only build.", [seen]
        fix = "Install a CUDA build of torch; pytorch.org gives the command for your driver."
    elif mask is not None and not select_gpus(mask, host_gpus) and not mask.startswith("MIG-"):
        severity, changes = "warning", process.facts.all(MaskChange)
        title = f'CUDA is unavailable: `{VISIBLE_DEVICES}="{mask}"` {"selects no GPU" if mask else "is empty"}.'
        facts, fix = [seen], f"Unset `{VISIBLE_DEVICES}`, or set it to indices from 0 to {len(host_gpus) - 1}."
        location = process.stacks.locate(changes[-1].stack) if changes else location
    elif driver and driver.cuda and torch.cuda and int(torch.cuda.partition(".")[0]) > driver.cuda // 1000:
        supported = words.cuda_version(driver.cuda)
        title = f"CUDA is unavailable: the driver is too old for this torch, which is built for CUDA {torch.cuda}."
        facts = [f"Driver {driver.version} supports CUDA up to {supported}.", seen]
        fix = f"Update the driver, or install a torch built for CUDA {supported} or earlier."
    elif read and read.count == 0:
        title, facts = "CUDA is unavailable: it found no device, although the driver lists some.", [seen]
        fix = "Run `python -c 'import torch; torch.cuda.init()'` to see CUDA's own error."
    else:
        return
    crashed = crashed_with(run, *_NO_CUDA_ERRORS)
    yield Finding(
        severity=severity,
        devices=ids(run.inventory.visible(process).values()),
        title=title,
        evidence=facts,
        fix=fix,
        measurements={"gpus_listed": len(host_gpus)},
        location=process.stacks.locate(process.raised.stack) if crashed and process.raised else location,
        explains_crash=crashed,
    )


@UnusedGpuRule("mask-too-late", Family.SETUP, needs=_NEEDS)
def mask_too_late(run: MeasuredRun, process: Process) -> Findings:
    """Cause: `CUDA_VISIBLE_DEVICES` changed after CUDA had read it. Even `torch.cuda.is_available()` reads it.
    Proof: the finding names both lines. A change that is undone, or that is made for a child process, is not reported.
    Fix: set it before `import torch`.
    """
    read, host_gpus = process.facts.last(MaskRead), run.inventory.host_gpus(process.host)
    if read is None:
        return
    changes = [
        each for each in process.facts.by_id(MaskChange).values() if each.time > read.time and not each.for_child
    ]
    visible = list(run.inventory.visible(process).values())
    if changes:
        wanted, location = changes[-1].mask, process.stacks.locate(changes[-1].stack)
        same_gpus = bool(host_gpus) and select_gpus(wanted, host_gpus) == select_gpus(read.mask, host_gpus)
        restored = list(process.facts.by_id(MaskChange).values())[-1].mask == read.mask
        if wanted == read.mask or same_gpus or restored:
            return
    elif read.mask and read.count and read.count > len(read.mask.split(",")):
        # It was read before `watch()` began, so only the number of devices shows that it was set too late.
        settings = syntax.strings(process, VISIBLE_DEVICES)
        wanted, location = read.mask, settings[0].location if settings else None
    else:
        return
    first = process.stacks.user_frame(read.stack) if changes and read.stack != NONE else None
    when = f"at {process.code.location_of(first)}, in {words.code(process.code.line_of(first))}" if first else "earlier"
    value = "unset" if wanted is None else f'set to "{wanted}"'
    used = run.inventory.used(process)
    ran = f", and ran on {titles(used)}" if used else ""
    sooner = f"before `import torch`, or on the command line: `{VISIBLE_DEVICES}={wanted or '...'} python ...`"
    if process.info.notebook:
        sooner = "in the first cell, and restart the kernel"
    yield Finding(
        severity="critical",
        devices=ids(without_work(visible)),
        title=f"`{VISIBLE_DEVICES}` was {value}{at(location)}, after CUDA had read it, so it had no effect.",
        evidence=[
            f"CUDA read the variable {when}, and never reads it again. Even `torch.cuda.is_available()` is enough.",
            f"The script went on seeing {words.count(read.count or 0, 'GPU')}{ran}.",
        ],
        fix=f"Set it {sooner}.",
        measurements={"visible_gpus": read.count or 0},
        location=location,
        explains_crash=crashed_with(run, "invalid device ordinal", "device >= 0 && device < num_gpus"),
    )


@Rule("device-order", Family.SETUP, each_process=True, gives_way_to=("mask-too-late",))
def device_order(run: MeasuredRun, process: Process) -> Findings:
    """Cause: CUDA numbers the fastest GPU first, and nvidia-smi numbers GPUs by their PCI bus.
    Proof: the UUIDs show that the two orders differ. It is `info` unless it makes the wrong GPU look idle.
    Fix: set `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    """
    visible, expected = run.inventory.visible(process), run.inventory.expected(process)
    moved = [
        (index, gpu, expected[index])
        for index, gpu in visible.items()
        if len(expected) == len(visible) and gpu.card_index not in (None, expected[index].card_index)
    ]
    if not moved:
        return
    # It misleads only if the GPU that nvidia-smi gives that number is not the one at work.
    misleading = [each for each in moved if each[1].processes and not each[2].processes]
    index, gpu, other = (misleading or moved)[0]
    yield Finding(
        severity="warning" if misleading else "info",
        devices=[],
        title=f"CUDA and nvidia-smi number the GPUs differently: `cuda:{index}` is nvidia-smi's GPU "
        f"{gpu.card_index}, not its GPU {other.card_index}.",
        evidence=[
            *(f"`cuda:{index}` is {gpu.name}, nvidia-smi's GPU {gpu.card_index}." for index, gpu, _ in moved[:8]),
            "CUDA puts the fastest GPU first, and nvidia-smi numbers GPUs by their PCI bus.",
        ],
        fix="Set `CUDA_DEVICE_ORDER=PCI_BUS_ID` before the script starts, and both will agree.",
        measurements={"cuda_index": index, "nvidia_smi_index": gpu.card_index or 0},
        location=None,
    )
