"""Process groups run on gloo, while they look like, and are as strict as, the backend that the script asked for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import driver, mode
from .driver import HOST
from .patching import wrap
from .tags import index_of, place, real_tensors, tensors_in

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "send", "recv", "recv_anysource"),
    *("allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)


def _is_gpu_only(group: Any) -> bool:
    config = dist.distributed_c10d._world.pg_backend_config.get(group, "cpu:gloo")
    return "cpu:" not in config


def _create_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    c10d = dist.distributed_c10d
    call = inspect.signature(original).bind(*args, **kwargs)
    asked, device = call.arguments["backend"], call.arguments.get("device_id")
    config = str(c10d.BackendConfig(asked))
    if "nccl" not in config and device is None:
        return original(*args, **kwargs)
    if "nccl" in config and not driver.cards():
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
    call.arguments.update(backend=c10d.Backend.GLOO, backend_options=None, device_id=None)
    group, store = original(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):  # and not the marker for a rank outside the group
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = config
        if device is not None and "nccl" in config:  # NCCL then connects at once
            _bound_devices[group.group_name] = driver.ensure_context(driver.resolve_gpu(device))
    return group, store


_bound_devices: dict[str, int] = {}


def _run_collective(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    # With the mode off, as inside an operation or in a future's callback, new tensors have no tags to check.
    if mode.is_on() and _is_gpu_only(group):
        with real_tensors():
            if any(index_of(tensor) == HOST for tensor in tensors_in((*args, *kwargs.values()))):
                raise RuntimeError("No backend type associated with device type cpu")
    with mode.set_aside():
        return original(group, *args, **kwargs)


def _run_barrier(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = kwargs.get("opts", args[0] if args else None)
    if isinstance(options, dist.BarrierOptions):
        if _is_gpu_only(group):  # NCCL's barrier is an all-reduce of a tensor on the GPU
            device = options.device_ids[0] if options.device_ids else _bound_devices.get(group.group_name)
            driver.ensure_context(driver.resolve_gpu(device))
        options.device, options.device_ids = torch.device("cpu"), []
    with mode.set_aside():
        return original(group, *args, **kwargs)


def _has_other_torch_function(original: Callable[[Any], bool], args: Any) -> bool:
    """Keeps the mode on inside collectives, which would otherwise be handed to it as operations."""
    with mode.set_aside():
        return original(args)


def _place_bucket(original: Callable[..., Any], bucket: Any) -> Any:
    """DDP's C++ allocates the buckets that communication hooks receive."""
    with real_tensors():
        parameters: list[Tensor] = bucket.parameters()
        return place(original(bucket), index_of(parameters[0]) if parameters else HOST)


def install() -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    group: Any = dist.ProcessGroup
    vars(c10d)["_NCCL_AVAILABLE"] = True
    wrap(c10d, "_new_process_group_helper", _create_group)
    if hasattr(c10d, "has_torch_function"):
        wrap(c10d, "has_torch_function", _has_other_torch_function)
    for name in _COLLECTIVES:
        if hasattr(group, name):  # torch renames them from time to time
            wrap(group, name, _run_collective)
    wrap(group, "barrier", _run_barrier)
    wrap(dist, "_verify_params_across_processes", _run_collective)
    wrap(dist.GradBucket, "buffer", _place_bucket)
    wrap(dist.GradBucket, "gradients", _place_bucket)
    # Collectives of Python objects choose their device by this: under NCCL, the current GPU.
    device_types = group._device_types.fget
    group._device_types = property(lambda self: [torch.device("cuda")] if _is_gpu_only(self) else device_types(self))
