"""Reads the diagnosis of a script that only starts CUDA as one of the machine."""

from __future__ import annotations

from msgspec.structs import replace

from gpuwatch.analysis import words
from gpuwatch.analysis.model import Diagnosis, Gpu


def usable_gpus(diagnosis: Diagnosis) -> list[Gpu]:
    unavailable = any(finding.id == "cuda-unavailable" for finding in diagnosis.findings)
    return [] if unavailable else [gpu for gpu in diagnosis.devices if gpu.state != "hidden"]


def as_machine(diagnosis: Diagnosis) -> Diagnosis:
    usable, hidden = usable_gpus(diagnosis), sum(gpu.state == "hidden" for gpu in diagnosis.devices)
    headline = (
        f"torch can use {words.count(len(usable), 'GPU')}"
        + f"; {words.count(hidden, 'card is', 'cards are')} hidden" * bool(hidden)
    )
    taken = {device for finding in diagnosis.findings if finding.id == "other-process" for device in finding.devices}
    devices = [
        replace(gpu, status="in use" if gpu.id in taken else "free" if gpu in usable else "unusable", sentence="")
        if gpu.state != "hidden"
        else gpu
        for gpu in diagnosis.devices
    ]
    findings = [replace(finding, location=None) for finding in diagnosis.findings]
    return replace(
        diagnosis,
        headline=f"{headline}." if usable else "torch can use no GPU.",
        devices=devices,
        findings=findings,
        notes=[],
    )
