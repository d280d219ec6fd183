"""Runs a command on a machine with simulated GPUs: python tests/sim_gpu 2 gpuwatch run train.py"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

import sim_gpu  # noqa: E402

parser = argparse.ArgumentParser(prog="python tests/sim_gpu", description=__doc__)
parser.add_argument("gpus", type=int, choices=range(1, 9))
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
with tempfile.NamedTemporaryFile() as state:
    variables = os.environ | sim_gpu.environment(options.gpus, os.environ.get("SIM_GPU_STATE", state.name))
    sys.exit(subprocess.run(options.command, env=variables).returncode)
