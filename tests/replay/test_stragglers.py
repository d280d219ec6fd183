"""Generated recordings of two ranks on the CPU, which reduce their gradients in every step."""

import random

import pytest

from gpuwatch.analysis.diagnose import diagnose
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.recording.facts import COLLECTIVE
from support.builder import BACKWARD, INTERVAL, LOADING, LOGGING, Builder


def findings(stack, steps):
    """`steps` has, for each step, the seconds that each rank spends in `stack`. The reduction then takes 0.25 s."""
    ranks = [Builder(gpus=0, rank=rank, world=2) for rank in range(2)]
    for seconds in steps:
        for rank, own in zip(ranks, seconds, strict=True):
            rank.spend(own, stack).mark(COLLECTIVE, label="gradients 0", ranks="0-1")
            rank.spend(max(seconds) - own + 0.25, BACKWARD).mark("step")
    diagnosis = diagnose(Job([rank.build() for rank in ranks]))
    assert (diagnosis.unjudged, diagnosis.steps) == ([], len(steps))
    return [finding for finding in diagnosis.findings if finding.severity != "info"]


def test_one_ranks_data_is_slow():
    (finding,) = findings(LOADING, [(0.25, 0.75)] * 30)
    assert (finding.id, finding.location.line, finding.share) == ("straggler", 2, pytest.approx(0.5))
    assert finding.measurements["late_rank"] == 1
    assert ("Rank 0 waited" in finding.title, "for rank 1" in finding.title) == (True, True)
    assert "data loading" in finding.fix


def test_data_that_is_slow_on_every_rank_makes_no_straggler():
    assert findings(LOADING, [(0.75, 0.75)] * 30) == []


def test_jitter_warm_up_and_one_long_pause_make_no_straggler():
    noise = random.Random(0)
    steps = [[0.75 + INTERVAL * noise.randrange(4) for _ in range(2)] for _ in range(60)]
    steps[0][0] = steps[30][0] = 16  # rank 1 waits for a fifth of steady training, but only once
    assert findings(LOGGING, steps) == []
