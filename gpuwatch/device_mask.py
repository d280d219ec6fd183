"""Reads CUDA's environment variables as CUDA does."""

import re
from collections.abc import Mapping, Sequence

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def visible_gpus(value: str | None, uuids: Sequence[str]) -> list[int]:
    """The positions in `uuids` of the GPUs behind cuda:0, cuda:1 and so on.

    The list ends at the first entry that names no GPU. If a GPU is named twice, none is visible.
    """
    if value is None:
        return list(range(len(uuids)))
    find = _gpu_by_uuid if value.startswith("GPU-") else _gpu_by_index
    gpus: list[int] = []
    for entry in value.split(","):
        gpu = find(entry.strip(), uuids)
        if gpu is None:
            break
        if gpu in gpus:
            return []
        gpus.append(gpu)
    return gpus


def virtual_uuid(gpu: int) -> str:
    return f"GPU-virtual-{gpu}"


def _gpu_by_index(entry: str, uuids: Sequence[str]) -> int | None:
    number = re.match(r"[+-]?[0-9]+", entry)  # like strtoul, which reads "1gpu2" as 1
    return int(number[0]) if number and 0 <= int(number[0]) < len(uuids) else None


def _gpu_by_uuid(entry: str, uuids: Sequence[str]) -> int | None:
    if entry in uuids:  # although GPU-virtual-1 is also the start of GPU-virtual-10
        return uuids.index(entry)
    matches = [gpu for gpu, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def is_launch_blocking(environment: Mapping[str, str]) -> bool:
    return environment.get("CUDA_LAUNCH_BLOCKING", "") not in ("", "0")
