"""What must hold for each replayed trace and for each recording in reports/samples."""

import copy
import math
from pathlib import Path

import msgspec
import numpy as np
import pytest

from gpuwatch.analysis.diagnose import diagnose
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.recording.reader import read_run
from support.replay import FAULTY, replay

SAMPLES = {path.name: path for path in (Path(__file__).parents[2] / "reports/samples").iterdir() if path.is_dir()}


@pytest.fixture(params=[*FAULTY, *sorted(SAMPLES)])
def recordings(request, tmp_path):
    """Each of them has a fault."""
    return read_run(SAMPLES.get(request.param) or replay(request.param, tmp_path))


def test_every_finding_has_its_measurements_as_numbers(recordings):
    findings = diagnose(Job(recordings, live=False)).findings
    assert findings
    for finding in findings:
        assert finding.measurements, finding.id
        for name, value in finding.measurements.items():
            assert type(value) in (int, float) and math.isfinite(value), (finding.id, name, value)


@pytest.mark.parametrize("window", [None, (0.5, 1e6)])
def test_diagnose_leaves_its_input_as_it_was_and_says_the_same_twice(recordings, window):
    before = copy.deepcopy(recordings)
    job = Job(recordings, live=False, window=window)
    first = msgspec.json.encode(diagnose(job))
    assert msgspec.json.encode(diagnose(job)) == first
    assert msgspec.json.encode(diagnose(Job(recordings, live=False, window=window))) == first
    for recording, original in zip(recordings, before, strict=True):
        np.testing.assert_equal(vars(recording), vars(original))
