"""Runs process groups on gloo, but keeps the name and the checks of the backend that the script asked for."""

import inspect
import re
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpuwatch.imports import after_import

from . import driver, errors, mode
from .driver import HOST
from .patching import do_nothing, wrap
from .tags import index_of, place, real_tensors, tensors_in

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "send", "recv", "recv_anysource"),
    *("allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)
_INTO_ONE_TENSOR = ("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single")
_GLOO_LACKS = re.compile(r"does not (support|implement)|Cannot use ReduceOp")
_GLOO_SETTLE_S = 0.1

# By group name. Setting `bound_device_id` itself would make torch split groups, which gloo cannot do.
_bound_devices: dict[str, int] = {}


def _is_gpu_only(group: Any) -> bool:
    config = dist.distributed_c10d._world.pg_backend_config.get(group, "cpu:gloo")
    return "cpu:" not in config


def _create_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    c10d = dist.distributed_c10d
    call = inspect.signature(original).bind(*args, **kwargs)
    asked, device = call.arguments["backend"], call.arguments.get("device_id")
    config = str(c10d.BackendConfig(asked))
    if "nccl" in config:
        if not driver.gpus():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        call.arguments.update(backend=c10d.Backend.GLOO, backend_options=None)
    call.arguments.update(device_id=None)
    group, store = original(*call.args, **call.kwargs)
    if "nccl" in config and isinstance(group, dist.ProcessGroup):  # and not the marker for a rank outside the group
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = config
        if device is not None:  # NCCL then connects at once
            _bound_devices[group.group_name] = driver.ensure_context(driver.resolve_gpu(device))
            warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    return group, store


def _destroy_group(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Gloo's threads need the GIL to drop their last work, and gloo has no call that waits for that.

    If they still need it when DDP frees the group, DDP holds the GIL and waits for them for ever.
    """
    time.sleep(_GLOO_SETTLE_S)
    original(*args, **kwargs)
    if not dist.is_initialized():
        _bound_devices.clear()


def _run_collective(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    # With the mode off, as inside an operation or in a future's callback, new tensors have no tags to check.
    if mode.is_on() and _is_gpu_only(group):
        with real_tensors():
            if any(index_of(tensor) == HOST for tensor in tensors_in((*args, *kwargs.values()))):
                raise RuntimeError("No backend type associated with device type cpu")
    try:
        with mode.set_aside():
            return original(group, *args, **kwargs)
    except RuntimeError as error:
        if _is_gpu_only(group) and "gloo" in str(error).lower() and _GLOO_LACKS.search(str(error)):
            raise errors.unsupported("This NCCL collective", f"In its place, gloo said: {error}") from None
        raise


def _flatten_for_gloo(
    original: Callable[..., Any], group: Any, output: Tensor, source: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """NCCL only counts elements, so it takes stacked shapes as well. Gloo insists on concatenated ones."""
    if _is_gpu_only(group) and output.is_contiguous():
        output, source = output.view(-1), source.reshape(-1)
    return original(group, output, source, *args, **kwargs)


def _average_by_sum(original: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """NCCL averages integers too, which Lightning's `sync_dist` relies on. Gloo cannot."""
    options: Any = kwargs.get("opts", args[0] if args else None)
    averages = isinstance(options, dist.AllreduceOptions) and options.reduceOp == dist.ReduceOp.AVG
    if not (averages and _is_gpu_only(group)):
        return original(group, tensors, *args, **kwargs)
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.SUM)
    work = original(group, tensors, options)
    work.wait()
    for tensor in tensors:
        tensor.detach().div_(group.size(), rounding_mode=None if tensor.is_floating_point() else "trunc")
    return work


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


class _LocalRandomness:
    """DTensor's tracker gives each shard its numbers by editing the CUDA generator's state, which ours lacks."""

    distribute_region_enabled = False
    __init__ = do_nothing

    def _distribute_region(self, *args: Any, **kwargs: Any) -> nullcontext[None]:
        return nullcontext()


def install() -> None:
    if not dist.is_available():
        return
    c10d = dist.distributed_c10d
    group: Any = dist.ProcessGroup
    vars(c10d).update(_NCCL_AVAILABLE=True, default_pg_nccl_timeout=timedelta(minutes=10))
    wrap(c10d, "_new_process_group_helper", _create_group)
    wrap(c10d, "destroy_process_group", _destroy_group)
    vars(dist)["destroy_process_group"] = c10d.destroy_process_group
    if hasattr(c10d, "has_torch_function"):
        wrap(c10d, "has_torch_function", _has_other_torch_function)
    for name in _COLLECTIVES:
        if hasattr(group, name):  # torch renames them from time to time
            wrap(group, name, _run_collective)
            if name in _INTO_ONE_TENSOR:
                wrap(group, name, _flatten_for_gloo)
    wrap(group, "allreduce", _average_by_sum)
    wrap(group, "barrier", _run_barrier)
    wrap(dist, "_verify_params_across_processes", _run_collective)
    wrap(dist.GradBucket, "buffer", _place_bucket)
    wrap(dist.GradBucket, "gradients", _place_bucket)
    # Collectives of Python objects choose their device by this: under NCCL, the current GPU.
    device_types = group._device_types.fget
    group._device_types = property(lambda self: [torch.device("cuda")] if _is_gpu_only(self) else device_types(self))
    after_import("torch.distributed.tensor._random", lambda m: vars(m).update(OffsetBasedRNGTracker=_LocalRandomness))
