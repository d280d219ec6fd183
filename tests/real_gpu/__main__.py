"""`make test-gpu`: every check that needs a real GPU, offline and in under nine minutes."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

parser = argparse.ArgumentParser(prog="python tests/real_gpu", description=__doc__)
parser.add_argument("--out", type=Path, required=True, help="the folder for results.md and recordings.tar.gz")
parser.add_argument("--wheels", type=Path, required=True, help="a folder of wheels to install first, if it exists")
options = parser.parse_args()

paths = [ROOT]
if options.wheels.is_dir():  # into a folder of its own, so that the machine's Python stays as it is
    paths.append(ROOT / "build/site-packages")
    install = ["install", "-q", "--no-index", "--no-deps", "--upgrade", "--target", paths[-1]]
    subprocess.run([sys.executable, "-m", "pip", *install, *options.wheels.glob("*.whl")], check=True)
sys.path[:1] = map(str, [ROOT / "tests", *paths])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, paths), os.getenv("PYTHONPATH")]))
os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}

from real_gpu.checks import run_all  # noqa: E402

sys.exit(run_all(options.out.resolve()))
