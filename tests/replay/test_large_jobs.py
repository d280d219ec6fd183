"""Generated recordings of jobs too large to run here."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import gpuwatch
from benchmarks.generate import Job
from gpuwatch.recording import reader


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


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    return Job(2, 7200, stall=(1190, 1230)).write(tmp_path_factory.mktemp("long"))


def assert_keeps_stalls_and_totals(diagnosis, whole):
    track = diagnosis.groups[0].track
    assert (diagnosis.seconds, diagnosis.steps, diagnosis.findings) == (whole.seconds, whole.steps, [])
    assert track.stalls == [(pytest.approx(1190, abs=1), pytest.approx(1230, abs=1), "host-work")]
    assert any("longest stall lasted 40 s at train.py:5" in note for note in diagnosis.notes)
    assert np.mean(track.utilization) == pytest.approx(np.mean(whole.groups[0].track.utilization), abs=0.2)
    assert diagnosis.pace.step_seconds == pytest.approx(0.1, rel=0.01)
    assert diagnosis.devices[0].module_calls == whole.devices[0].module_calls
    assert sum(diagnosis.devices[0].ledger.values()) == pytest.approx(1)


def test_the_last_minutes_are_judged_without_reading_the_rest(long_run, tmp_path):
    whole, run = gpuwatch.load(long_run).diagnosis, Path(shutil.copytree(long_run, tmp_path / "run"))
    for file in run.rglob("*.gpuwatch"):  # a reader that looked there would report the damage
        data = file.read_bytes()
        file.write_bytes(data[:100] + b"x" * (len(data) * 8 // 10) + data[100 + len(data) * 8 // 10 :])
    diagnosis = gpuwatch.load(run, last=600).diagnosis
    assert (diagnosis.judged_from, "damaged" in str(diagnosis.notes)) == (pytest.approx(6600), False)
    assert_keeps_stalls_and_totals(diagnosis, whole)


@pytest.mark.parametrize("summary", ["kept", "missing", "damaged"])
def test_a_run_too_large_to_hold(long_run, tmp_path, monkeypatch, summary):
    whole, run = gpuwatch.load(long_run).diagnosis, Path(shutil.copytree(long_run, tmp_path / "run"))
    for file in list(run.rglob("*.summary")) if summary != "kept" else ():
        file.unlink() if summary == "missing" else file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    monkeypatch.setattr(reader, "DETAIL_BYTES", 1 << 20)
    diagnosis = gpuwatch.load(run).diagnosis
    assert (5000 < diagnosis.judged_from < 7000, diagnosis.unjudged) == (True, [])
    assert_keeps_stalls_and_totals(diagnosis, whole)


def test_a_healthy_end_does_not_clear_a_run_that_was_idle_before(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "DETAIL_BYTES", 1 << 20)
    run = Job(2, 7200, stall=(1000, 4000)).write(tmp_path)
    assert "busy only 5" in gpuwatch.load(run).diagnosis.headline
    assert "mostly at train.py:5" in gpuwatch.load(run).diagnosis.headline
    assert gpuwatch.load(run, last=300).diagnosis.headline.startswith("No fault found")


def test_a_straggler_in_the_last_minutes_through_the_command(lab):
    Job(4, 1800, straggler=2).write(lab.folder / "out")
    done = lab.gpuwatch("report", "out", "--last", "5m")
    (finding,) = lab.findings()["findings"]
    assert (finding["id"], finding["share"]) == ("straggler", pytest.approx(0.5, abs=0.05))
    assert "about the last 5 min of 30 min" in done.stderr
