"""Compiled code does not pass through the mode, so it runs eagerly."""

from __future__ import annotations

import sys

import torch

from gpuwatch.imports import after_import


def _run_compiled_code_eagerly() -> None:
    # Unlike switching Dynamo off, this keeps the wrapper with its `_orig_mod`, which scripts and checkpoints name.
    torch.compiler.set_stance("force_eager")


def _keep_fake_tensors_off_cuda() -> None:
    """DTensor works out shapes with fake tensors, which open the real device if they believe there is one."""
    sys.modules["torch._subclasses.fake_tensor"].FakeTensorMode.avoid_device_init = True


def install() -> None:
    torch.jit._state.disable()
    after_import("torch._dynamo", _run_compiled_code_eagerly)
    after_import("torch._subclasses.fake_tensor", _keep_fake_tensors_off_cuda)
