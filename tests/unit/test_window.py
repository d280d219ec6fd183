"""`gpuwatch.load(path, window=(start, end))` judges only that time."""

import math

import pytest

import gpuwatch
from support.builder import LOGGING, Builder


@pytest.fixture
def slow_at_first(tmp_path):
    """For 30 s the GPU is idle for half of each step, and for 30 s more it is never idle."""
    return Builder().train(30, LOGGING, 0.5).train(30).write(tmp_path)


@pytest.mark.parametrize(
    ("window", "share"), [(None, 14 / 58), ((0, 30), 0.5), ((20, 40), 0.25)], ids=["whole", "first half", "middle"]
)
def test_a_fault_has_the_share_that_it_has_in_the_window(slow_at_first, window, share):
    (finding,) = gpuwatch.load(slow_at_first, window=window).findings
    assert (finding.id, finding.location.line, finding.share) == ("host-work", 8, pytest.approx(share, abs=0.002))


@pytest.mark.parametrize("window", [(30, 60), (30, 1000), (30, math.inf)])
def test_a_fault_before_the_window_is_not_found(slow_at_first, window):
    diagnosis = gpuwatch.load(slow_at_first, window=window).diagnosis
    assert (diagnosis.findings, diagnosis.unjudged, diagnosis.devices[0].busy_share) == ([], [], 1)
    assert (diagnosis.judged_from, diagnosis.seconds) == (30, 60)


def test_a_fault_after_the_window_is_not_found(tmp_path):
    diagnosis = gpuwatch.load(Builder().train(30).train(30, LOGGING, 0.5).write(tmp_path), window=(0, 30)).diagnosis
    assert (diagnosis.findings, diagnosis.devices[0].busy_share, diagnosis.steps) == ([], 1, 30)


@pytest.mark.parametrize("window", [(30, 10), (10, 10), (-5, 10), (math.nan, 10), (100, 200)], ids=str)
def test_a_bad_window_is_refused(slow_at_first, window):
    with pytest.raises(gpuwatch.GpuwatchError) as refusal:
        gpuwatch.load(slow_at_first, window=window)
    assert "window" in str(refusal.value).replace(str(slow_at_first), "")  # the path has this test's name in it
