"""Stand-ins for the C++ entry points under torch.cuda and torch.accelerator, whose Python code runs unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gpuwatch.device_mask import virtual_uuid

from . import driver, memory, randomness
from .patching import do_nothing, replace, wrap
from .refusals import RefusingNamespace

# Caches, debugging aids and tuning knobs, which mean nothing here and which a script does not rely on.
_WITHOUT_EFFECT = (
    *("_cuda_emptyCache", "_cuda_ipc_collect", "_cuda_clearCublasWorkspaces", "_cuda_sleep", "_host_emptyCache"),
    *("_cuda_setMemoryFraction", "_cuda_set_sync_debug_mode", "_cuda_cudaCachingAllocator_set_allocator_settings"),
    *("_accelerator_emptyCache", "_accelerator_emptyHostCache"),
)
_NCCL_VERSION = 2 << 32 | 21 << 16 | 5  # 2.21.5. torch logs it, and compares it before it uses bfloat16


@dataclass(frozen=True)
class DeviceProperties:
    uuid: str
    name: str = "Virtual GPU"
    total_memory: int = memory.TOTAL_BYTES
    major: int = 8  # the first generation with bfloat16 and TF32, which scripts test for
    minor: int = 0
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    L2_cache_size: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = "Virtual GPU"


def _properties(index: int) -> DeviceProperties:
    return DeviceProperties(uuid=virtual_uuid(driver.gpus()[index]).removeprefix("GPU-"))  # as torch has it


def _initialize() -> None:
    if not driver.gpus():
        raise RuntimeError("No CUDA GPUs are available")
    randomness.create_default_generators()


def _synchronize(index: int | None = None) -> None:
    driver.ensure_context(driver.resolve_gpu(index))


def _profile_cpu_only(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Otherwise torch's profiler starts CUPTI, or logs a failed CUDA event for every operation."""
    kwargs.pop("use_cuda", None)
    original(*args, **{**kwargs, "use_device": None, "use_cpu": True})


def install() -> None:
    replace(torch._C, **dict.fromkeys(_WITHOUT_EFFECT, do_nothing))
    replace(
        torch._C,
        _cuda_init=_initialize,
        _cuda_getDeviceCount=lambda: len(driver.gpus()),
        _cuda_isInBadFork=driver.in_bad_fork,
        _cuda_hasPrimaryContext=driver.has_context,
        _cuda_getDevice=driver.current_device,
        _cuda_setDevice=driver.set_device,
        _cuda_exchangeDevice=driver.exchange_device,
        _cuda_maybeExchangeDevice=driver.restore_device,
        _cuda_synchronize=_synchronize,
        _cuda_canDeviceAccessPeer=lambda device, peer: device != peer,
        _cuda_isCurrentStreamCapturing=lambda: False,
        _cuda_get_sync_debug_mode=lambda: 0,
        _cuda_getArchFlags=lambda: "sm_80",
        _nccl_version=lambda: _NCCL_VERSION,
        _nccl_version_suffix=lambda: b"",
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_getMemoryFraction=lambda index: 1.0,
        _cuda_memoryStats=memory.stats,
        _cuda_resetPeakMemoryStats=memory.reset_peak,
        _cuda_resetAccumulatedMemoryStats=memory.reset_totals,
        _get_accelerator=lambda check=False: torch.device("cuda"),
        _accelerator_getAccelerator=lambda: torch.device("cuda"),
        _accelerator_deviceCount=torch.cuda.device_count,
        _accelerator_getDeviceIndex=driver.current_device,
        _accelerator_setDeviceIndex=driver.set_device,
        _accelerator_exchangeDevice=driver.exchange_device,
        _accelerator_maybeExchangeDevice=driver.restore_device,
        _accelerator_synchronizeDevice=_synchronize,
        _accelerator_isAllocatorInitialized=torch.cuda.is_initialized,
        _accelerator_getDeviceStats=memory.stats,
        _accelerator_getMemoryInfo=memory.free_and_total,
        _accelerator_resetPeakStats=memory.reset_peak,
        _accelerator_resetAccumulatedStats=memory.reset_totals,
    )
    # torch.cuda bound these names when it was imported, or gets them from C++ when it initialises.
    replace(
        torch.cuda,
        _is_in_bad_fork=driver.in_bad_fork,
        _exchange_device=driver.exchange_device,
        _maybe_exchange_device=driver.restore_device,
        _get_device_properties=_properties,
        _device_count_nvml=lambda: len(driver.gpus_selected_now()),
    )
    replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=lambda: False)

    runtime, annotations = RefusingNamespace("torch.cuda.cudart()"), RefusingNamespace("NVTX")
    replace(runtime, cudaMemGetInfo=memory.free_and_total, cudaProfilerStart=lambda: 0, cudaProfilerStop=lambda: 0)
    vars(runtime)["cudaError"] = type("cudaError", (), {"success": 0})
    replace(annotations, **dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), do_nothing))
    vars(torch.cuda)["_cudart"] = runtime
    vars(torch.cuda.nvtx)["_nvtx"] = annotations

    replace(torch.backends.cudnn, is_acceptable=lambda tensor: False)
    wrap(torch.autograd.profiler.profile, "__init__", _profile_cpu_only)
