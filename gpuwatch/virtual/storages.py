"""Keeps a storage's device when it is saved, loaded, resized or sent to another process."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from . import driver
from .driver import HOST
from .frames import hidden
from .patching import replace, wrap
from .tags import index_of_storage, tag_storage


def _location(storage: UntypedStorage) -> str | None:
    index = index_of_storage(storage)
    return None if index == HOST else driver.label(index)


@hidden
def _restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
    if not location.startswith("cuda"):
        return None
    return tag_storage(storage, driver.resolve(torch.serialization._validate_device(location, "cuda")))


def _create(original: Callable[..., UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
    index = HOST if kwargs.get("device") is None else driver.resolve(kwargs["device"])
    return original(*args, **kwargs) if index == HOST else tag_storage(original(*args), index)


def _copy_to_gpu(storage: UntypedStorage, device: Any = None, non_blocking: bool = False) -> UntypedStorage:
    return tag_storage(storage.clone(), driver.resolve_gpu(device))


def _resize(original: Callable[..., Any], storage: UntypedStorage, size: int) -> Any:
    """FSDP frees and regains a parameter's memory in this way."""
    result = original(storage, size)
    if (index := index_of_storage(storage)) != HOST:
        tag_storage(storage, index)
    return result


@hidden
def _receive(index: int, rebuild: Callable[..., UntypedStorage], args: tuple[Any, ...]) -> UntypedStorage:
    return tag_storage(rebuild(*args), index)


@hidden
def _send(storage: UntypedStorage) -> Any:
    """Shared CPU memory stands in for CUDA's handles between processes."""
    index, recipe = index_of_storage(storage), reduce_storage(storage)
    return recipe if index == HOST else (_receive, (index, *recipe))


def install() -> None:
    torch.serialization.register_package(0, _location, _restore)  # type: ignore[arg-type]
    replace(UntypedStorage, cuda=_copy_to_gpu)
    wrap(UntypedStorage, "__new__", _create)
    wrap(UntypedStorage, "resize_", _resize)
    ForkingPickler.register(UntypedStorage, _send)
