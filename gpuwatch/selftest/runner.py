"""Runs the checks in a process of their own, so that a crash or a hang there is a result too."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from gpuwatch.selftest import Check

SECONDS = 50


def run_checks(device: int) -> list[Check]:
    """`device` is the CUDA index of the GPU to use."""
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "checks.jsonl")
        results.touch()
        command = [sys.executable, "-m", "gpuwatch.selftest.checks", str(device), str(results)]
        package = str(Path(__file__).parents[2])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (os.getenv("PYTHONPATH"), package)))}
        try:
            done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, timeout=SECONDS)
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            failure = done.returncode and f"no: exit code {done.returncode}. {last_words}"
        except subprocess.TimeoutExpired:
            failure = f"no: they were stopped after {SECONDS} s"
        checks = [msgspec.json.decode(line, type=Check) for line in results.read_bytes().splitlines()]
    return [*checks, Check("All checks ran", False, failure)] if failure else checks
