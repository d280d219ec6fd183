"""Turns the diagnosis of a script that only starts CUDA into a description of the machine."""

from msgspec.structs import replace

from gpuwatch.analysis import words
from gpuwatch.analysis.diagnosis import Diagnosis, GpuSummary
from gpuwatch.analysis.rules.setup.visible_gpus import cuda_unavailable


def usable_gpus(diagnosis: Diagnosis) -> list[GpuSummary]:
    unavailable = diagnosis.unjudged or any(finding.id == cuda_unavailable.id for finding in diagnosis.findings)
    return [] if unavailable else [gpu for gpu in diagnosis.devices if gpu.state != "hidden"]


def as_machine(diagnosis: Diagnosis) -> Diagnosis:
    usable = len(usable_gpus(diagnosis))

    def with_status(gpu: GpuSummary) -> GpuSummary:
        status = "in use" if gpu.held_by_others else "free" if usable else "unusable"
        return gpu if gpu.state == "hidden" else replace(gpu, status=status, sentence="")

    hidden = sum(gpu.state == "hidden" for gpu in diagnosis.devices)
    besides = f"; {words.count(hidden, 'GPU is', 'GPUs are')} hidden" if hidden else ""
    return replace(
        diagnosis,
        headline=next(iter(diagnosis.unjudged), None)
        or (f"torch can use {words.count(usable, 'GPU')}{besides}." if usable else "torch can use no GPU."),
        devices=list(map(with_status, diagnosis.devices)),
        findings=[replace(finding, location=None) for finding in diagnosis.findings],
        notes=[],
        unjudged=[],
        headline_quotes=None,
    )
