"""Brings the batches of older formats up to the current one."""

from msgspec.structs import replace

from gpuwatch.masking.code import mask_code
from gpuwatch.masking.command import mask_command
from gpuwatch.masking.text import mask_text
from gpuwatch.recording.facts import Fact, Frame, Missing, ProcessInfo, Raised, Source
from gpuwatch.recording.format import Batch


def from_format_1(batch: Batch) -> Batch:
    batch.facts = list(map(_fact_from_format_1, batch.facts))
    return batch


def _fact_from_format_1(fact: Fact) -> Fact:
    """Format 1 had no `failed` flag. It also masked less, so its text is masked again."""
    if isinstance(fact, Missing):
        return replace(fact, failed=fact.failed or fact.why.startswith("it failed "))
    if isinstance(fact, ProcessInfo):
        return replace(fact, command=mask_command(fact.command))
    if isinstance(fact, Raised):
        return replace(fact, message=mask_text(fact.message))
    if isinstance(fact, Source):
        return replace(fact, text=mask_code(fact.text))
    return replace(fact, code=mask_code(fact.code)) if isinstance(fact, Frame) and fact.user else fact
