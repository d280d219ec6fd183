"""What is installed."""

import sys
import zipfile
from pathlib import Path

import msgspec
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def test_the_demo_runs_from_a_built_wheel(lab):
    lab.command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder, cwd=ROOT, check=True)
    zipfile.ZipFile(next(lab.folder.glob("torch_gpuwatch-*.whl"))).extractall(lab.folder / "site")
    installed = {"PYTHONPATH": str(lab.folder / "site")}
    assert (
        str(lab.folder) in lab.command(sys.executable, "-c", "import gpuwatch; print(gpuwatch)", env=installed).stdout
    )
    assert lab.gpuwatch("demo", "wrapper-unused", "--out", "out", env=installed).returncode == 0
    assert lab.findings()["findings"][0]["id"] == "wrapper-unused"


@pytest.mark.parametrize("version", ["2.6.0a0+ecf3bae40a.nv25.01", "2.13.0+cpu", "2.19.0.dev20270101+cu140", "3.0.0"])
def test_installing_keeps_the_torch_that_is_there(version):
    requirements = map(
        Requirement, msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]["dependencies"]
    )
    assert next(each for each in requirements if each.name == "torch").specifier.contains(version, prereleases=True)
