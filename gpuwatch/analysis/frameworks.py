"""Recognises the framework that owns the loop, so that advice comes in its terms."""

from __future__ import annotations

import re
from typing import Literal

from gpuwatch.analysis import syntax
from gpuwatch.analysis.program import Program
from gpuwatch.recording.facts import Frame

Framework = Literal["trainer", "lightning", "accelerate", "plain"]

_SIGNS: dict[Framework, str] = {
    "trainer": r"[/\\]transformers[/\\]trainer\.py",
    "lightning": r"[/\\](lightning|pytorch_lightning|lightning_fabric)[/\\]",
    "accelerate": r"[/\\]accelerate[/\\](accelerator|optimizer|data_loader)\.py",
}


def framework_of(program: Program) -> Framework:
    files = "\n".join({frame.file for frame in program.log.all(Frame) if not frame.user})
    return next((name for name, sign in _SIGNS.items() if re.search(sign, files)), "plain")


def settings_call(program: Program) -> syntax.Piece | None:
    """Where the user configures the framework."""
    names = {"trainer": ("TrainingArguments",), "lightning": ("Trainer", "Fabric"), "accelerate": ("Accelerator",)}
    calls = syntax.calls_to(program, *names.get(framework_of(program), ()))
    return calls[0] if len(calls) == 1 else None


def how_to_use_gpus(program: Program, gpus: int) -> str:
    """How this script gets one replica on each of that many GPUs."""
    framework, notebook = framework_of(program), program.process.notebook
    if framework == "lightning":
        return f'Pass `devices={gpus}, strategy="{"ddp_notebook" if notebook else "ddp"}"` to Lightning\'s Trainer.'
    if notebook and framework != "plain":
        return f"Put the training in a function and call `accelerate.notebook_launcher(train, num_processes={gpus})`."
    if notebook:
        return "Wrap the model with `model = nn.DataParallel(model)`, call that, and grow the batch to match."
    if framework == "accelerate":
        return f"Start the script with `accelerate launch --multi_gpu --num_processes {gpus}`."
    launch = f"`torchrun --nproc-per-node {gpus}`"
    if framework == "trainer" or program.joined:
        return f"Start the script with {launch}."
    quick = "or, in one line but slower, `model = nn.DataParallel(model)`"
    if program.events_of("no-grad") and not program.events_of("step", "forward"):
        return f"Start the script with {launch}, and give each process its own GPU and share of the inputs; {quick}."
    return f"Wrap the model in `DistributedDataParallel` and start the script with {launch}; {quick}."
