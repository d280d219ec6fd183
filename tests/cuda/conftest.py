"""The tests of this folder need a CUDA build of torch, which runs on the simulated GPUs. `make test-cuda` runs them."""

import os
import textwrap

import pytest

import sim_gpu
from support.lab import Lab
from support.timed import START


@pytest.fixture(autouse=True, scope="session")
def simulated_driver(tmp_path_factory):
    """The process from which the scripts are forked must start with it."""
    os.environ.update(sim_gpu.environment(1, tmp_path_factory.mktemp("simulated") / "truth"))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, simulated=True)


@pytest.fixture
def timed(lab):
    def run(source, *args, machine=None, gpus=1, **options):
        return lab.run(START + textwrap.dedent(source), *args, gpus=gpus, machine=machine, **options)

    return run
