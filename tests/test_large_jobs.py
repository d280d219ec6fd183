"""Generated recordings of jobs too large to run here."""

import pytest

import gpuwatch
from benchmarks.generate import Job


def diagnose(job, folder):
    diagnosis = gpuwatch.load(job.write(folder)).diagnosis
    assert diagnosis.notes == []
    return diagnosis


def test_alike_ranks_fold_and_the_outlier_stands_out(tmp_path):
    diagnosis = diagnose(Job(64, 40, straggler=37, skew=3), tmp_path)
    (finding,) = diagnosis.findings
    assert (finding.id, finding.location.line) == ("straggler", 5)
    assert finding.speedup == pytest.approx(2, rel=0.1)
    assert [(group.title, group.outlier) for group in diagnosis.groups] == [
        ("63 GPUs on 8 hosts (ranks 0-36, 38-63)", False),
        ("node4 GPU 5 (rank 37)", True),
    ]
    assert diagnosis.groups[0].typical.idle_by_cause["waiting-on-peers"] == pytest.approx(0.5, abs=0.05)
    assert len(diagnosis.devices) == 64


@pytest.mark.parametrize("clocks", [{"skew": -40}, {"drift": 1e-4}])
def test_clocks_that_differ_make_no_straggler(tmp_path, clocks):
    diagnosis = diagnose(Job(16, 1500, **clocks), tmp_path)
    assert (diagnosis.findings, len(diagnosis.groups)) == ([], 1)
    assert diagnosis.seconds == pytest.approx(1500, abs=1)


def test_a_short_stall_survives_the_thinning_and_is_no_finding(tmp_path):
    diagnosis = diagnose(Job(2, 7200, stall=(5000, 5001)), tmp_path)
    track, times = diagnosis.groups[0].track, diagnosis.timeline.times
    assert (diagnosis.findings, len(times)) == ([], 1000)
    assert [time for time, low in zip(times, track.utilization_low, strict=True) if low == 0 and time > 10] == [
        pytest.approx(5000, abs=7.2)
    ]
    assert track.stalls == [(pytest.approx(5000, abs=0.2), pytest.approx(5001, abs=0.2), "host-work")]


@pytest.mark.parametrize(("traffic", "found"), [(0.04, ["communication-bound"]), (0.002, [])])
def test_traffic_that_compute_does_not_hide(tmp_path, traffic, found):
    assert [finding.id for finding in diagnose(Job(4, 30, traffic=traffic), tmp_path).findings] == found
