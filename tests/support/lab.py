"""Runs scripts under gpuwatch: quickly, in children forked with torch already imported, or through the real command."""

import contextlib
import faulthandler
import itertools
import json
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import gpuwatch
import sim_gpu
from gpuwatch.launch import settings

GPUWATCH = [sys.executable, "-m", "gpuwatch"]
PRELUDE = """\
import os, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader
FIXED = "--fixed" in sys.argv
def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
def learn(optimizer, output):
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
def sgd(*models):
    return torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.01)
"""

_ports = itertools.count(20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")))
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "torch._dynamo", "gpuwatch.capture.install", "support.lab"])


class Result:
    def __init__(self, path, script, codes):
        self.path, self.script, self.codes = path, script, codes
        self.stdout, self.stderr = (path.with_suffix(suffix).read_text() for suffix in (".out", ".err"))

    @property
    def diagnosis(self):
        if not hasattr(self, "_diagnosis"):
            self._diagnosis = gpuwatch.Run(self.path, live=False).diagnosis
            assert not [note for note in self._diagnosis.notes + self._diagnosis.unjudged if "bug in gpuwatch" in note]
        return self._diagnosis

    @property
    def faults(self):
        return [finding.id for finding in self.diagnosis.findings if finding.severity != "info"]

    def only(self, id, line=None, says=()):
        """The run's one fault, checked for its line and its words."""
        assert self.faults == [id], (self.faults, self.diagnosis.headline, self.stderr[-1500:])
        finding = self.diagnosis.findings[0]
        if line:
            assert line in self.line(finding.location), finding.location
        text = " ".join([finding.title, *finding.evidence, finding.fix])
        assert not [words for words in says if words not in text], text
        return finding

    def is_healthy(self):
        assert not any(self.codes), self.stderr[-1500:]
        assert ("gpuwatch:" not in self.stderr, self.diagnosis.unjudged) == (True, [])
        assert self.faults == [], [finding.title for finding in self.diagnosis.findings]
        return True

    def line(self, location):
        assert Path(location.file).name == self.script.name
        return self.script.read_text().splitlines()[location.line - 1]


class Lab:
    def __init__(self, folder, simulated=False):
        """Its GPUs are virtual ones, as in a dry run, or else simulated ones under torch's real CUDA code."""
        self.folder, self._simulated = folder, simulated
        self._numbers = itertools.count()

    def write(self, source, name="train.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source), encoding="utf-8")
        return path

    def run(self, script, *args, gpus=2, ranks=0, machine=None, watched=True, env=(), before="", timeout=90):
        """`before` is code that runs before gpuwatch starts."""
        script = script if isinstance(script, Path) else self.write(script)
        path = self.folder / f"run{next(self._numbers)}"
        environment = {**os.environ, **self._gpus(gpus, path), **dict(env)}
        virtual_gpus = 0 if self._simulated else gpus
        if ranks:
            environment = {
                "WORLD_SIZE": str(ranks),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(free_port()),
            } | environment
        children = []
        for rank in range(ranks or 1):
            own = environment | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks else {})
            children.append(
                _forks.Process(target=_child, args=(script, args, path, own, virtual_gpus, machine, watched, before))
            )
            children[-1].start()
        try:
            deadline = time.monotonic() + timeout
            for child in children:
                child.join(deadline - time.monotonic())
        finally:
            for child in children:
                child.terminate()
            for child in children:
                child.join(1)
                child.kill()
                child.join()
        return Result(path, script, [child.exitcode for child in children])

    def broken_and_fixed(self, source, id, line=None, says=(), **options):
        finding = self.run(source, **options).only(id, line, says)
        assert self.run(source, "--fixed", **options).is_healthy()
        return finding

    def apply(self, diff):
        subprocess.run(["git", "apply", "-"], input=diff, text=True, cwd=self.folder, check=True)
        return self.folder / "train.py"

    def environment(self, gpus=1):
        return {**os.environ, **self._gpus(gpus, self.folder / f"command{next(self._numbers)}")}

    def _gpus(self, count, path):
        return sim_gpu.environment(count, path.with_suffix(".truth")) if self._simulated else {}

    def command(self, *words, env=(), gpus=1, **options):
        """Any command, in the lab's folder."""
        options = {"capture_output": True, "text": True, "timeout": 180, "cwd": self.folder} | options
        return subprocess.run(list(map(str, words)), env=self.environment(gpus) | dict(env), **options)

    def gpuwatch(self, *words, **options):
        return self.command(*GPUWATCH, *words, **options)

    def findings(self, run="out"):
        return json.loads((self.folder / run / "findings.json").read_text())


def free_port():
    """Below the ports that the system hands to clients, and from a range of this pytest worker's own."""
    for port in _ports:
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port


def torchrun(ranks):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}"]


def _child(script, args, path, environment, gpus, machine, watched, before):
    from gpuwatch import virtual
    from gpuwatch.capture import session
    from gpuwatch.capture.nvml.sampler import NvmlSampler
    from gpuwatch.launch import startup

    os.environ.clear()
    os.environ.update(environment)
    os.chdir(script.parent if script.is_relative_to(path.parent) else path.parent)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(path.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # whole lines, since ranks share the file
    faulthandler.register(signal.SIGTERM, file=2, chain=True)  # shows where a child that timed out stands
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.process._parent_process = None
    sys.argv, sys.orig_argv = [str(script), *args], [sys.executable, str(script), *args]
    if gpus:
        virtual.install(gpus)
        virtual.on_context_created(startup._context_made)
    if before:
        exec(before, {"torch": sys.modules["torch"]})
    if machine:
        machine.install()
    if watched:
        os.environ.update({settings.RUN: str(path), settings.RUN_ID: "test"})
        os.environ[settings.VIRTUAL_GPUS] = str(gpus)
        startup.begin(models_may_exist=False)
        if not gpus:
            NvmlSampler(session.current.recorder)
    error = None
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception as raised:
        error = raised
        traceback.print_exc()
    if watched:
        session.current.end(error)
    sys.exit(bool(error))
