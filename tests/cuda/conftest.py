"""The tests of this folder need a CUDA build of torch, which runs on the simulated GPUs. `make test-cuda` runs them."""

import os

import pytest

import sim_gpu
from support.lab import Lab


@pytest.fixture(autouse=True, scope="session")
def simulated_driver(tmp_path_factory):
    """The process from which the scripts are forked must start with it."""
    os.environ.update(sim_gpu.environment(1, tmp_path_factory.mktemp("simulated") / "truth"))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path, simulated=True)
