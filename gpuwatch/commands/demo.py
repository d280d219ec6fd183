"""gpuwatch demo"""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Optional

import typer

from gpuwatch.commands.doctor import examine_machine
from gpuwatch.commands.options import Open, open_in_browser
from gpuwatch.demos import DEMOS
from gpuwatch.errors import GpuwatchError, log
from gpuwatch.launch.folders import open_folder
from gpuwatch.launch.launcher import launch
from gpuwatch.result import Run
from gpuwatch.verdict import conclude


def demo(
    name: Annotated[Optional[str], typer.Argument(help="A demo, or `all`.", show_default=next(iter(DEMOS)))] = None,
    fixed: Annotated[bool, typer.Option("--fixed", help="Run the script with its fault fixed.")] = False,
    only_list: Annotated[bool, typer.Option("--list", help="List the demos and run none.")] = False,
    out: Annotated[
        Optional[Path], typer.Option(help="The run's folder.", show_default="reports/demo-<name>-<time>")
    ] = None,
    open_report: Open = False,
) -> None:
    """Train a small model that has a classic fault, and explain it: on real GPUs if enough are free."""
    if name not in (*DEMOS, "all", None):
        raise GpuwatchError(f"there is no demo {name!r}: choose {', '.join(DEMOS)} or all")
    names = [] if only_list else list(DEMOS) if name == "all" else [name or next(iter(DEMOS))]
    out = out and out.expanduser()
    uuids = _free_gpus() if names else []
    for each in names:
        run = _run_demo(each, fixed, uuids, out / each if out and name == "all" else out)
        if open_report:
            open_in_browser(run.report_path)
    if only_list or name is None:
        if names:
            print()
        print("Run any of these with `gpuwatch demo NAME`, and again with `--fixed`:")
        for each, details in DEMOS.items():
            print(f"  {each:21}{details.summary}")


def _free_gpus() -> list[str]:
    from gpuwatch.analysis.views.doctor import usable_gpus

    if not shutil.which("nvidia-smi"):  # saves importing torch just to hear that there is no driver
        return []
    return [gpu.uuid for gpu in usable_gpus(examine_machine()) if gpu.uuid and not gpu.held_by_others]


def _run_demo(name: str, fixed: bool, uuids: list[str], out: Optional[Path]) -> Run:
    from gpuwatch.analysis import words

    details = DEMOS[name]
    if out and (out / details.script).exists():
        raise GpuwatchError(f"{out} already holds a {details.script}: choose another output folder")
    path, run_id = open_folder(out, None, f"demo-{name}-fixed" if fixed else f"demo-{name}")
    (path / details.script).write_text(details.source(fixed), encoding="utf-8")
    real = len(uuids) >= details.gpus
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids[: details.gpus] if real else map(str, range(details.gpus)))
    script = f"the fixed {details.script}" if fixed else details.script
    free = words.count(len(uuids), "real one is", "real ones are") if uuids else "no real one is"
    kind = "real GPUs" if real else f"virtual GPUs, since {free} free"
    log(f"{details.summary} Training {script} on {details.gpus} {kind}.")
    outcome = launch([sys.executable, details.script], path, run_id, 0 if real else details.gpus, directory=path)
    run = Run(path, live=False)
    diagnosis = conclude(run)
    # One demo crashes on purpose.
    if diagnosis is None or (outcome.exit_code and not any(finding.explains_crash for finding in diagnosis.findings)):
        raise typer.Exit(1)
    return run
