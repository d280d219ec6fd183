"""Prints the tables of docs/performance.md. Name some of the parts, workloads or tools to run only those."""

import argparse
import contextlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.generate import Job
from benchmarks.pairs import GPUWATCH, SETTLING_SECONDS, overhead, worker

CPU_WORKLOADS, GPU_WORKLOADS = ["tiny_layers", "many_modules", "inference"], ["launch_bound", "gpu_bound"]
TWO_GPU_WORKLOADS = ["ddp", "data_parallel"]
TOOLS = ["watch", "cli", "traceml", "profiler"]
MIB = 2**20


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def steps(names, seconds):
    gpus = int(subprocess.check_output([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]))
    row("Workload", "Bare step", "Tool", "Steady", f"First {SETTLING_SECONDS} s")
    for workload in chosen(names, CPU_WORKLOADS + GPU_WORKLOADS + TWO_GPU_WORKLOADS):
        if gpus < (workload in GPU_WORKLOADS) + 2 * (workload in TWO_GPU_WORKLOADS):
            row(workload, "not measured: too few GPUs")
            continue
        for tool in chosen(names, TOOLS):
            if (workload, tool) == ("ddp", "traceml"):  # it starts its ranks itself
                continue
            step, *shares = overhead(workload, tool, seconds if tool in ("watch", "cli") else seconds / 6)
            row(workload, f"{step * 1000:.2f} ms", tool, *(f"{s:+.2%} ± {error:.2%}" for s, error in shares[::-1]))


def start(names, seconds):
    def printed(*command):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "first_line.py").write_text("import time; print(time.time())")
            began = time.time()
            output = float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
            return output - began if output > 1e9 else output

    def median(*command):
        return statistics.median(printed(*command) for _ in range(11))

    timed = "import time; {}; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    row("`import gpuwatch`", f"{median(sys.executable, '-c', timed.format('pass', 'import gpuwatch')) * 1000:.1f} ms")
    delay = median(*GPUWATCH, "run", "first_line.py") - median(sys.executable, "first_line.py")
    row("Delay before the script starts", f"{delay:.2f} s")
    entering = timed.format("import torch, gpuwatch", "gpuwatch.start()")
    row("Entering `watch()`", f"{median(sys.executable, '-c', entering):.2f} s")


def footprint(names, seconds):
    with worker("one_layer", "bare") as bare:
        bare.ask(10_000)
        baseline = bare.ask("memory")
    for tool in ("watch", "cli"):
        with worker("one_layer", tool) as watched:
            added = []
            for count in (10_000, 90_000, 900_000):
                watched.ask(count)
                added.append(f"{(watched.ask('memory') - baseline) / MIB:.0f}")
            at_end = (watched.ask("stop") - baseline) / MIB
        row(
            f"Memory added by {tool} after 10^4, 10^5 and 10^6 steps",
            f"{', '.join(added)} MiB ({at_end:.0f} at its end)",
        )
    for workload in ("one_layer", *CPU_WORKLOADS):
        with worker(workload, "cli") as watched:
            sizes = []
            for _ in range(2):
                end = time.monotonic() + 30
                while time.monotonic() < end:
                    watched.ask(1 if workload == "many_modules" else 50)
                sizes.append(sum(file.stat().st_size for file in watched.folder.rglob("script-*")))
            watched.ask("stop")
            row(f"Recording of {workload}", f"{(sizes[1] - sizes[0]) * 120 / 1e6:.1f} MB an hour")
            _report(f"Report of one minute of {workload}", watched.folder / "run")


def reports(names, seconds):
    jobs = {
        "8 GPUs for 24 hours": Job(8, 86_400, stall=(50_000, 50_002)),
        "512 ranks for 10 minutes": Job(512, 600, straggler=137),
    }
    for title, job in jobs.items():
        with _generated(job) as folder:
            _report(f"Report of {title}", folder)


def week(names, seconds):
    """Apart from the rest, since it writes 23 GB."""
    for title, job in {"an hour": Job(64, 3600), "7 days": Job(64, 7 * 86_400, stall=(300_000, 300_090))}.items():
        with _generated(job) as folder:
            _report(f"Report of 64 ranks for {title}", folder)
            _report(f"Report of the last 10 minutes of {title}", folder, "--last", "10m")


@contextlib.contextmanager
def _generated(job):
    with tempfile.TemporaryDirectory() as folder:
        # In a child, or the generator's memory would count towards the report's.
        code = f"from benchmarks.generate import *; {job!r}.write(Path({folder!r}))"
        subprocess.run([sys.executable, "-c", code], check=True)
        yield Path(folder)


def _report(title, run, *options):
    from playwright.sync_api import sync_playwright

    began = time.perf_counter()
    usage = os.wait4(subprocess.Popen([*GPUWATCH, "report", run, *options], stderr=subprocess.DEVNULL).pid, 0)[2]
    seconds, page = time.perf_counter() - began, run / "report.html"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        began = time.perf_counter()
        tab.goto(page.as_uri())
        shown = time.perf_counter() - began
        charts = f", charts in {_until_charts(tab) - began:.1f} s" if tab.query_selector("#timeline-chart") else ""
    size = f"{page.stat().st_size / 1e6:.1f} MB of HTML, shown in {shown:.1f} s{charts}"
    row(title, f"{seconds:.1f} s, {usage.ru_maxrss / 1024:,.0f} MiB, {size}")


def _until_charts(tab):
    tab.wait_for_selector(".js-plotly-plot .main-svg")
    return time.perf_counter()


def chosen(names, choices):
    return [choice for choice in choices if choice in names] or choices


PARTS = {part.__name__: part for part in (steps, start, footprint, reports, week)}
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "names", nargs="*", help=", ".join([*PARTS, *CPU_WORKLOADS, *GPU_WORKLOADS, *TWO_GPU_WORKLOADS, *TOOLS])
)
parser.add_argument("--seconds", type=float, default=45, help="of paired blocks for each of gpuwatch's step times")
options = parser.parse_args()
if unknown := set(options.names) - {*PARTS, *CPU_WORKLOADS, *GPU_WORKLOADS, *TWO_GPU_WORKLOADS, *TOOLS}:
    parser.error(f"unknown: {', '.join(unknown)}")
print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
for name in (
    (chosen(options.names, list(PARTS)) if options.names else list(PARTS)[:-1])
    if not options.names or set(options.names) & set(PARTS)
    else ["steps"]
):
    print()
    PARTS[name](options.names, options.seconds)
