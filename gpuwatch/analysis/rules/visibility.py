"""CUDA sees no GPU, or not the ones that the user thinks."""

from __future__ import annotations

from collections.abc import Iterator

from gpuwatch.analysis import syntax, words
from gpuwatch.analysis.board import titles
from gpuwatch.analysis.evidence import Evidence
from gpuwatch.analysis.hardware import mask_of, select
from gpuwatch.analysis.model import Finding, Severity
from gpuwatch.analysis.program import Program
from gpuwatch.analysis.rules.common import crashed_with, ids, without_work
from gpuwatch.analysis.words import at
from gpuwatch.device_mask import MASK_VARIABLE
from gpuwatch.recording import sources
from gpuwatch.recording.facts import NONE, Device, Driver, MaskChange, MaskRead, Missing, NoDriver, Torch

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


def cuda_unavailable(evidence: Evidence, program: Program) -> Iterator[Finding]:
    torch, read = program.log.last(Torch), program.log.last(MaskRead)
    if torch is None or program.log.all(Device) or (read and read.count):
        return
    on_host = [each.log for each in evidence.job.everyone if each.host == program.host]
    driver = next(filter(None, (log.last(Driver) for log in on_host)), None)
    no_driver = next(filter(None, (log.last(NoDriver) for log in on_host)), None)
    cards, mask = evidence.hardware.cards(program.host), mask_of(program)
    seen = f"The driver lists {words.count(len(cards), 'card')}: {words.listing(card.name for card in cards)}."
    severity: Severity = "critical"
    location = program.locate(read.stack) if read else None
    if torch.rocm:
        return
    if no_driver and no_driver.problem == "mismatch":
        title, facts = "CUDA is unavailable: the loaded NVIDIA driver is older or newer than its libraries.", []
        facts.append("That happens when the driver is updated while the machine runs. `nvidia-smi` fails too.")
        fix = "Reboot the machine. Installing the driver again does not help."
    elif no_driver and no_driver.problem == "other":
        if read is None:  # CUDA was not asked, and it may work without NVML
            return
        why = next((each.why for log in on_host for each in log.all(Missing) if each.what == sources.NVML), "")
        title, facts = "CUDA is unavailable: the NVIDIA driver is installed, but does not answer.", [f"NVML: {why}."]
        fix = "Run `nvidia-smi` to see the driver's own error. In a container, restart the container."
    elif not cards:
        if no_driver is None and driver is None:
            return
        on_bus = no_driver.cards_on_bus if no_driver else 0
        severity = "critical" if on_bus else "info"
        title = "CUDA is unavailable: " + ("no NVIDIA driver was found." if no_driver else "the driver lists no GPU.")
        facts = [f"The PCI bus has {words.count(on_bus, 'NVIDIA card')}."] if on_bus else []
        if torch.cuda is None:
            facts.append(f"torch {torch.version} is also a build without CUDA.")
        fix = (
            "Install the NVIDIA driver; in a container, start it with `--gpus all`."
            if on_bus
            else "To check a multi-GPU script on this machine, use `gpuwatch run --virtual-gpus 2`."
        )
    elif torch.cuda is None and not evidence.job.virtual:
        title, facts = f"CUDA is unavailable: torch {torch.version} is a CPU-only build.", [seen]
        fix = "Install a CUDA build of torch; pytorch.org gives the command for your driver."
    elif mask is not None and not select(mask, cards) and not mask.startswith("MIG-"):
        severity, changes = "warning", program.log.all(MaskChange)
        title = f'CUDA is unavailable: the mask `{MASK_VARIABLE}="{mask}"` {"selects no card" if mask else "is empty"}.'
        facts, fix = [seen], f"Unset `{MASK_VARIABLE}`, or set it to indices from 0 to {len(cards) - 1}."
        location = program.locate(changes[-1].stack) if changes else location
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
    crashed = crashed_with(evidence, *_NO_CUDA_ERRORS)
    yield Finding(
        id="cuda-unavailable",
        severity=severity,
        devices=ids(evidence.hardware.visible(program).values()),
        title=title,
        evidence=facts,
        fix=fix,
        location=program.locate(program.raised.stack) if crashed and program.raised else location,
        explains_crash=crashed,
    )


def mask_too_late(evidence: Evidence, program: Program) -> Iterator[Finding]:
    read, cards = program.log.last(MaskRead), evidence.hardware.cards(program.host)
    if read is None:
        return
    changes = [each for each in program.log.by_id(MaskChange).values() if each.time > read.time and not each.for_child]
    visible = list(evidence.hardware.visible(program).values())
    if changes:
        wanted, location = changes[-1].mask, program.locate(changes[-1].stack)
        same_cards = bool(cards) and select(wanted, cards) == select(read.mask, cards)
        restored = list(program.log.by_id(MaskChange).values())[-1].mask == read.mask
        if wanted == read.mask or same_cards or restored:
            return
    elif read.mask and read.count and read.count > len(read.mask.split(",")):
        # It was read before the watch began, and only the number of devices shows that it came too late.
        settings = syntax.strings(program, MASK_VARIABLE)
        wanted, location = read.mask, settings[0].location if settings else None
    else:
        return
    first = program.user_frame(read.stack) if changes and read.stack != NONE else None
    when = f"at {program.location_of(first)}, in {words.code(program.line_of(first))}" if first else "earlier"
    value = "unset" if wanted is None else f'set to "{wanted}"'
    used = evidence.hardware.used(program)
    ran = f", and ran on {titles(used)}" if used else ""
    sooner = f"before `import torch`, or on the command line: `{MASK_VARIABLE}={wanted or '...'} python ...`"
    if program.process.notebook:
        sooner = "in the first cell, and restart the kernel"
    yield Finding(
        id="mask-too-late",
        severity="critical",
        devices=ids(without_work(visible)),
        title=f"`{MASK_VARIABLE}` was {value}{at(location)}, after CUDA had read it, so it had no effect.",
        evidence=[
            f"CUDA read the variable {when}, and never reads it again. Even `torch.cuda.is_available()` is enough.",
            f"The script went on seeing {words.count(read.count or 0, 'GPU')}{ran}.",
        ],
        fix=f"Set it {sooner}.",
        location=location,
        explains_crash=crashed_with(evidence, "invalid device ordinal", "device >= 0 && device < num_gpus"),
    )


def device_order(evidence: Evidence, program: Program) -> Iterator[Finding]:
    visible, expected = evidence.hardware.visible(program), evidence.hardware.expected(program)
    moved = [
        (index, board, expected[index])
        for index, board in visible.items()
        if len(expected) == len(visible) and board.card_index not in (None, expected[index].card_index)
    ]
    if not moved:
        return
    # It misleads only if the card that nvidia-smi gives that number is not the one at work.
    misleading = [each for each in moved if each[1].workers and not each[2].workers]
    index, board, other = (misleading or moved)[0]
    yield Finding(
        id="device-order",
        severity="warning" if misleading else "info",
        devices=[],
        title=f"CUDA and nvidia-smi number the cards differently: `cuda:{index}` is nvidia-smi's GPU "
        f"{board.card_index}, not its GPU {other.card_index}.",
        evidence=[
            *(f"`cuda:{index}` is {board.name}, nvidia-smi's GPU {board.card_index}." for index, board, _ in moved[:8]),
            "CUDA puts the fastest card first, and nvidia-smi goes by the PCI bus.",
        ],
        fix="Set `CUDA_DEVICE_ORDER=PCI_BUS_ID` before the script starts, and both will agree.",
        location=None,
    )
