"""Recordings that earlier versions wrote still open."""

from pathlib import Path

import pytest

import gpuwatch

ROOT = Path(__file__).parents[2]

SAMPLES = {"bypassed-wrapper": "wrapper-bypassed", "slow-dataset": "input-starved", "straggler": "straggler"}


@pytest.mark.parametrize("name", SAMPLES)
def test_recordings_of_format_1_still_open(name):
    diagnosis = gpuwatch.load(ROOT / "reports/samples" / name).diagnosis
    assert (diagnosis.findings[0].id, diagnosis.outcome) == (SAMPLES[name], "finished")


@pytest.mark.parametrize(("name", "outcome"), [("hang", "stopped"), ("killed", "crashed")])
def test_recordings_of_format_2_still_open(name, outcome):
    diagnosis = gpuwatch.load(ROOT / "reports/samples" / name).diagnosis
    (finding,) = diagnosis.findings
    assert (finding.id, diagnosis.outcome, len(finding.location.excerpt), diagnosis.unjudged) == (name, outcome, 5, [])
