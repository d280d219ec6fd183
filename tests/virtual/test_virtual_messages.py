"""Tracebacks, warnings, and the refusal of what needs a real GPU."""

import io
import sys
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from virtual_process import mlp, on_four_gpus, randn, run_alone

from gpuwatch import virtual

PACKAGE = virtual.__path__[0]


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 2

    @staticmethod
    def backward(context, gradient):
        raise RuntimeError("the script's own error")


class AddsGpu0(nn.Module):
    def forward(self, rows):
        return rows + randn(1, device=0)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame cannot take itself out of a traceback")
@on_four_gpus
def test_tracebacks_hold_only_the_script_and_torch():
    for fail in (
        *(lambda: randn(2) + torch.ones(2), lambda: randn(2) @ randn(3), lambda: F.mse_loss(randn(2), torch.ones(2))),
        *(lambda: torch.cuda.set_device(9), lambda: torch.cuda.Stream(9), lambda: torch.cuda.CUDAGraph()),
        lambda: FailsInBackward.apply(randn(1).requires_grad_()).backward(),
        lambda: nn.DataParallel(AddsGpu0())(randn(4, 1)),
    ):
        with pytest.raises(RuntimeError) as caught:
            fail()
        text = "".join(traceback.format_exception(caught.value))
        assert "in <lambda>" in text
        assert PACKAGE not in text
    assert "Original Traceback" in text


def raise_warnings(device):
    rows = torch.ones(2, 1, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            torch.tensor(rows)  # from C++
            torch.tensor(rows)
            F.mse_loss(rows, rows[:, 0])  # from Python, for its caller
            nn.Softmax()(rows)  # for a caller further out
    return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]


def test_warnings_point_where_they_do_without_virtual_gpus():
    expected = raise_warnings("cpu")
    assert len(expected) == 4
    assert run_alone(raise_warnings, device="cuda") == expected


@on_four_gpus
def test_what_needs_a_real_gpu_names_the_dry_run():
    from torch.utils.cpp_extension import CUDAExtension

    torch.library.define("extension::kernel", "(Tensor values) -> Tensor")
    torch.library.impl("extension::kernel", "cuda", lambda values: values + 1)
    for use in (
        *(torch.cuda.CUDAGraph, torch.cuda.graph_pool_handle, torch.cuda.utilization, torch.cuda.memory_snapshot),
        *(torch.cuda.current_blas_handle, torch.cuda.nccl.unique_id, torch.cuda.cudart().cudaHostRegister),
        lambda: CUDAExtension("extension", ["kernel.cu"]),
        lambda: torch.ops.extension.kernel(randn(1)),
        *[lambda: torch.jit.save(torch.jit.script(mlp()), io.BytesIO())] * hasattr(torch.jit, "save"),
    ):
        with pytest.raises(RuntimeError, match=r"cannot run in a dry run \(--virtual-gpus\)"):
            use()


@on_four_gpus
def test_the_scripts_own_errors_are_not_blamed_on_the_dry_run():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        randn(2, 3) @ randn(2, 3)
    assert "dry run" not in str(caught.value)
