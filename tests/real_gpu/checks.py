"""The checks of `make test-gpu`. The most telling come first, and the results are saved after each one."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import gpuwatch
import twin_gpu
from support.cases import CASES, mistake, read_cases
from support.lab import GPUWATCH, torchrun

SECONDS = 525
ROOT = Path(__file__).parents[2]
_TOO_SLOW_TO_START = ("healthy_trainer", "healthy_reduce_overhead")
TIMING = [name for name, case in read_cases("timing").items() if case["gpus"] == 1 and name not in _TOO_SLOW_TO_START]


class Results:
    def __init__(self, out, runs):
        self.out, self.runs, self.started = out, runs, time.monotonic()
        self.rows, self.outputs = [], []

    def command(self, *words, limit=60, env=(), cwd=None):
        """The exit code and the output. Past its time limit, the command and all that it started are killed."""
        seconds = min(limit, self.started + SECONDS - time.monotonic())
        if seconds < 3:
            raise TimeoutError("not run, since the nine minutes were over")
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            options = {"stdout": output, "stderr": output, "cwd": cwd or self.runs, "env": os.environ | dict(env)}
            process = subprocess.Popen(list(map(str, words)), **options)
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.Error):
                        each.kill()
                raise TimeoutError(f"stopped after {seconds:.0f} s") from None
            output.seek(0)
            return process.returncode, output.read().strip()

    def diagnose(self, name, *command, env=()):
        self.command(*GPUWATCH, "run", "--out", name, "--", *command, env=env)
        return gpuwatch.load(self.runs / name).diagnosis

    def check(self, name, test, *args):
        """`test` returns whether it passed, and a line about what it saw."""
        began = time.monotonic()
        try:
            passed, seen = test(self, *args)
        except (TimeoutError, gpuwatch.GpuwatchError) as error:
            passed, seen = False, str(error)
        self.rows.append((passed, name, time.monotonic() - began, " ".join(seen.split())))
        print("ok  " if passed else "FAIL", name, self.rows[-1][-1], flush=True)
        self.save()

    @property
    def summary(self):
        passed = sum(row[0] for row in self.rows)
        return f"{passed} passed, {len(self.rows) - passed} failed"

    def save(self):
        kind = "**simulated** GPUs" if "SIM_GPUS" in os.environ else "a real GPU"
        lines = [f"# `make test-gpu` on {kind}", "", f"{self.summary}, in {time.monotonic() - self.started:.0f} s.", ""]
        lines += ["| | Check | Seconds | Seen |", "| --- | --- | --- | --- |"]
        lines += [f"| {'ok' if ok else 'FAIL'} | {name} | {s:.0f} | {seen} |" for ok, name, s, seen in self.rows]
        lines += [f"\n```text\n{output}\n```" for output in self.outputs]
        (self.out / "results.md").write_text("\n".join(lines) + "\n")


def doctor(results):
    code, output = results.command(*GPUWATCH, "doctor", "--test")
    results.outputs.append(output)
    return code == 0, output.partition("\n")[0]


def case(results, name, fixed, on_twin):
    details = read_cases()[name]
    command = [*(torchrun(details["ranks"]) if "ranks" in details else [sys.executable]), CASES / f"{name}.py"]
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    env = twin_gpu.environment(details["gpus"]) if on_twin else one_gpu
    diagnosis = results.diagnose(name + ".fixed" * fixed, *command, *["--fixed"] * fixed, env=env)
    wrong = mistake(name, fixed, diagnosis)
    return not wrong, wrong or diagnosis.headline


def straggler(results):
    diagnosis = results.diagnose("straggler", *torchrun(2), Path(__file__).with_name("straggler.py"))
    found = next((finding for finding in diagnosis.findings if finding.id == "straggler"), None)
    line = dict(found.location.excerpt)[found.location.line] if found and found.location else ""
    return "time.sleep" in line and "for rank 0" in found.title, found.title if found else diagnosis.headline


def benchmark(results, workload):
    """It passes if it ran. Ten seconds of pairs are too few to hold a cost of 1% to."""
    command = sys.executable, "-m", "benchmarks", workload, "cli", "--seconds", 10
    code, output = results.command(*command, limit=100, cwd=ROOT)
    results.outputs.append(output)
    return code == 0 and "±" in output, output.rpartition("\n")[2].replace("|", ";").strip("; ")


def run_all(out):
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as runs:
        results = Results(out, Path(runs))
        results.check("doctor --test", doctor)
        results.check("a straggler under NCCL", straggler)
        for name in TIMING:
            results.check(name, case, name, False, False)
        twin_gpu.build()
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 6)) as pool:  # these measure no time
            names = read_cases("placement", "distributed")
            list(pool.map(lambda name: results.check(f"{name}, on twin GPUs", case, name, False, True), names))
        for workload in ("launch_bound", "gpu_bound"):
            results.check(f"the {workload} benchmark", benchmark, workload)
        for name in (name for name in TIMING if "finding" in read_cases()[name]):
            results.check(f"{name}, fixed", case, name, True, False)
        for page in Path(runs).glob("*/report.html"):  # they are large, and `gpuwatch report` makes them again
            page.unlink()
        shutil.make_archive(out / "recordings", "gztar", runs)
    print(results.summary)
    return not all(row[0] for row in results.rows)
