"""Reads the diagnosis of a script that only starts CUDA as one of the machine."""

from __future__ import annotations

from msgspec.structs import replace

from gpuwatch.analysis import words
from gpuwatch.analysis.model import Diagnosis, Gpu


def as_machine(diagnosis: Diagnosis) -> Diagnosis:
    unavailable = bool(diagnosis.unjudged) or any(finding.id == "cuda-unavailable" for finding in diagnosis.findings)
    taken = {device for finding in diagnosis.findings if finding.id == "other-process" for device in finding.devices}

    def with_status(gpu: Gpu) -> Gpu:
        status = "in use" if gpu.id in taken else "unusable" if unavailable else "free"
        return gpu if gpu.state == "hidden" else replace(gpu, status=status, sentence="")

    hidden = sum(gpu.state == "hidden" for gpu in diagnosis.devices)
    usable = 0 if unavailable else len(diagnosis.devices) - hidden
    besides = f"; {words.count(hidden, 'card is', 'cards are')} hidden" if hidden else ""
    return replace(
        diagnosis,
        headline=next(iter(diagnosis.unjudged), None)
        or (f"torch can use {words.count(usable, 'GPU')}{besides}." if usable else "torch can use no GPU."),
        devices=list(map(with_status, diagnosis.devices)),
        findings=[replace(finding, location=None) for finding in diagnosis.findings],
        notes=[],
        unjudged=[],
    )
