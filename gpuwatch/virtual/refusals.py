"""Blocks every use of a real GPU, with an error that names the dry run."""

import os
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gpuwatch.device_mask import VISIBLE_DEVICES
from gpuwatch.imports import after_import

from .errors import unsupported
from .frames import hidden
from .patching import replace

_ENTRY_POINTS = ("_cuda_", "_nccl_", "_accelerator_", "_gds_")
# These only read or write a setting of the build.
_HARMLESS = {
    *("_cuda_getCompiledVersion", "_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
    *("_accelerator_getAllocatorSettings", "_accelerator_setAllocatorSettings"),
}


def refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(what)

    return refuse


class RefusingNamespace:
    """Has every function, and refuses those that were not set on it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_"):
            raise AttributeError(name)
        return hidden(refusal(f"{self._name}.{name}"))


def _hide_real_gpus() -> None:
    """CUDA reads CUDA_VISIBLE_DEVICES only once. An empty value hides the real GPUs from C++ code too."""
    scripts_value = os.environ.get(VISIBLE_DEVICES)
    os.environ[VISIBLE_DEVICES] = ""
    try:
        if torch._C._cuda_getDeviceCount():
            raise RuntimeError("--virtual-gpus cannot start: this process has already opened a real GPU")
    finally:
        del os.environ[VISIBLE_DEVICES]
        if scripts_value is not None:
            os.environ[VISIBLE_DEVICES] = scripts_value


def _refuse_entry_point(name: str) -> Any:
    replace(torch._C, **{name: refusal(f"torch._C.{name}")})
    return vars(torch._C)[name]


def _missing_entry_point(name: str) -> Any:
    """A CPU build has none of the entry points that torch.cuda goes on to call once it sees a GPU."""
    if name.startswith(("_cuda_", "_nccl_")):
        return _refuse_entry_point(name)
    raise AttributeError(f"module 'torch._C' has no attribute '{name}'")


def _refuse_class(cls: Any, what: str) -> None:
    cls.__new__ = staticmethod(hidden(refusal(what)))


def _refuse_cuda_extensions(cpp_extension: object) -> None:
    # Every build with CUDA sources looks for the toolkit through this function, and no other build does.
    replace(cpp_extension, _join_cuda_home=refusal("A CUDA extension"))


def install() -> None:
    if torch.cuda._is_compiled():
        _hide_real_gpus()
    else:
        replace(torch._C, __getattr__=_missing_entry_point)
    for name, value in list(vars(torch._C).items()):
        if name.startswith(_ENTRY_POINTS) and name not in _HARMLESS and not isinstance(value, type):
            _refuse_entry_point(name)

    _refuse_class(torch.cuda.CUDAGraph, "A CUDA graph")
    _refuse_class(torch.cuda.MemPool, "A CUDA memory pool")
    _refuse_class(torch.cuda.ExternalStream, "An external CUDA stream")
    if hasattr(torch.accelerator, "Graph"):
        _refuse_class(torch.accelerator.Graph, "A CUDA graph")
    replace(torch.cuda.graphs, _graph_pool_handle=refusal("A CUDA graph"))
    replace(
        torch.cuda,
        make_graphed_callables=refusal("A CUDA graph"),
        list_gpu_processes=refusal("Listing a GPU's processes"),
        _get_pynvml_handler=refusal("Reading a GPU's utilization or sensors"),
    )
    after_import("triton.runtime.jit", lambda jit: replace(jit.KernelInterface, __getitem__=refusal("A Triton kernel")))
    after_import("torch.utils.cpp_extension", _refuse_cuda_extensions)
