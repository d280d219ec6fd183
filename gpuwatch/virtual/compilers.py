"""Compiled code does not pass through the mode, so it runs eagerly."""

from __future__ import annotations

import torch

from gpuwatch.imports import after_import


def _run_compiled_code_eagerly() -> None:
    # Unlike switching Dynamo off, this keeps the wrapper with its `_orig_mod`, which scripts and checkpoints name.
    torch.compiler.set_stance("force_eager")


def install() -> None:
    torch.jit._state.disable()
    after_import("torch._dynamo", _run_compiled_code_eagerly)
