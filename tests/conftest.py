import os

import pytest

from support.lab import Lab


@pytest.fixture(autouse=True, scope="session")
def neutral_environment():
    """The same on a cluster or on a machine with GPUs as on a laptop."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_", "GPUWATCH_", "TORCHELASTIC_"))]:
        del os.environ[name]
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
