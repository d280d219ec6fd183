"""What is installed, and what the docs promise."""

import runpy
import sys
import zipfile
from pathlib import Path

import msgspec
import pytest
from packaging.requirements import Requirement

import gpuwatch

ROOT = Path(__file__).parents[1]
SAMPLES = {"bypassed-wrapper": "wrapper-bypassed", "slow-dataset": "input-starved", "straggler": "straggler"}


def test_the_demo_runs_from_a_built_wheel(lab):
    lab.command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", lab.folder, cwd=ROOT, check=True)
    zipfile.ZipFile(next(lab.folder.glob("torch_gpuwatch-*.whl"))).extractall(lab.folder / "site")
    installed = {"PYTHONPATH": str(lab.folder / "site")}
    assert (
        str(lab.folder) in lab.command(sys.executable, "-c", "import gpuwatch; print(gpuwatch)", env=installed).stdout
    )
    assert lab.gpuwatch("demo", "wrapper-unused", "--out", "out", env=installed).returncode == 0
    assert lab.findings()["findings"][0]["id"] == "wrapper-unused"


@pytest.mark.parametrize("name", SAMPLES)
def test_recordings_of_format_1_still_open(name):
    diagnosis = gpuwatch.load(ROOT / "reports/samples" / name).diagnosis
    assert (diagnosis.findings[0].id, diagnosis.outcome) == (SAMPLES[name], "finished")


@pytest.mark.parametrize(("name", "outcome"), [("hang", "stopped"), ("killed", "crashed")])
def test_recordings_of_format_2_still_open(name, outcome):
    diagnosis = gpuwatch.load(ROOT / "reports/samples" / name).diagnosis
    (finding,) = diagnosis.findings
    assert (finding.id, diagnosis.outcome, len(finding.location.excerpt), diagnosis.unjudged) == (name, outcome, 5, [])


def test_the_page_of_findings_is_what_the_rules_say():
    assert runpy.run_path(ROOT / "docs/write_findings.py")["page"]() == (ROOT / "docs/findings.md").read_text()


@pytest.mark.parametrize("version", ["2.6.0a0+ecf3bae40a.nv25.01", "2.13.0+cpu", "2.19.0.dev20270101+cu140", "3.0.0"])
def test_installing_keeps_the_torch_that_is_there(version):
    requirements = map(
        Requirement, msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["project"]["dependencies"]
    )
    assert next(each for each in requirements if each.name == "torch").specifier.contains(version, prereleases=True)
