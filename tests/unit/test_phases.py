"""Which part of a run is steady training."""

import pytest

from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.timing.phases import Phase, find_phases
from gpuwatch.recording.facts import NONE, Compile
from support.builder import BACKWARD, LOGGING, SETUP, START, Builder

START_UP, STEADY, EVALUATION, WIND_DOWN = Phase.START_UP, Phase.STEADY, Phase.EVALUATION, Phase.WIND_DOWN
PLAIN = [(0, 2, START_UP), (2, 10, STEADY), (10, 12, WIND_DOWN)]


def ten_steps(then=2):
    """They end at 1, 2, ... 10 s."""
    return Builder().train(10).spend(then, LOGGING, idle=True)


def phases_of(builder, ended=True, hung_since=None, window=None):
    job = Job([builder.build(ended)], live=False, window=window)
    return find_phases(job.processes[0], job.seconds, hung_since)


def spans(builder, **options):
    phases = phases_of(builder, **options)
    return list(zip(phases.edges[:-1].tolist(), phases.edges[1:].tolist(), map(Phase, phases.kinds), strict=True))


def compiles(*starts, reason=""):
    return [Compile(start=START + start, end=START + start + 0.5, stack=NONE, reason=reason) for start in starts]


def test_steady_training_lasts_from_the_second_step_to_the_last():
    assert spans(ten_steps()) == PLAIN


def test_a_script_that_never_trains_is_all_start_up():
    assert spans(Builder().spend(3, SETUP, idle=True)) == [(0, 3, START_UP)]


@pytest.mark.parametrize(
    ("silence", "expected"), [(0.5, [(0, 2, START_UP), (2, 10.5, STEADY)]), (2, PLAIN)], ids=["short", "long"]
)
def test_a_loop_that_was_cut_off_ran_up_to_the_cut_unless_it_had_long_been_silent(silence, expected):
    assert spans(ten_steps(then=silence), ended=False) == expected


def test_calls_without_gradients_between_two_steps_are_evaluation():
    run = Builder().train(5).spend(3, LOGGING).train(5).mark("no-grad", 5.75, 6.25, 6.75, 7.25)
    # The calls begin 0.5 s apart, and that much is added on each side.
    assert spans(run) == [(0, 2, START_UP), (2, 5.25, STEADY), (5.25, 7.75, EVALUATION), (7.75, 13, STEADY)]


def test_a_teacher_that_runs_in_every_step_is_training():
    assert spans(ten_steps().mark("no-grad", *(step + 0.25 for step in range(10)))) == PLAIN


def test_only_the_first_batch_of_a_loader_is_start_up():
    run = ten_steps().mark("epoch", 4.25, 7.25, owner=0).mark("batch", 4.75, 7.75, owner=0)
    assert phases_of(run).spans(START_UP) == [(0, 2), (4.25, 4.75)]


def test_a_first_compile_is_start_up_whenever_it_comes():
    assert phases_of(ten_steps().add(*compiles(6.25))).spans(START_UP) == [(0, 2), (6.25, 6.75)]


@pytest.mark.parametrize(("starts", "steady_seconds"), [((4.25, 6.25), 7), ((4.25, 6.25, 8.25), 8)])
def test_two_recompiles_are_start_up_and_three_are_training(starts, steady_seconds):
    assert phases_of(ten_steps().add(*compiles(*starts, reason="size"))).seconds(STEADY) == steady_seconds


def test_a_hang_takes_the_rest_of_the_run():
    assert spans(ten_steps(), hung_since=11)[2:] == [(10, 11, WIND_DOWN), (11, 12, Phase.HUNG)]


def test_the_time_before_a_window_is_set_apart():
    assert spans(ten_steps(), window=(4, 8)) == [(0, 4, Phase.EARLIER), (4, 8, STEADY)]


@pytest.mark.parametrize(
    ("kinds", "unit"),
    [
        (["batch"], "batch"),
        (["batch", "forward"], "forward pass"),
        (["batch", "forward", "step"], "optimizer step"),
        (["batch", "forward", "step", "marked"], "marked step"),
    ],
)
def test_the_best_series_counts_the_steps(kinds, unit):
    run = Builder().spend(12, BACKWARD)
    for kind in kinds:
        run.mark(kind, *range(1, 11))
    assert phases_of(run).unit == unit


@pytest.mark.parametrize(("times", "total"), [((1.5, 2.5, 3.5, 4.5), 6), ((7, 8, 9, 10), 10)], ids=["turns", "stages"])
def test_a_second_optimizer_adds_steps_only_if_it_takes_over(times, total):
    run = Builder().train(6).spend(4, BACKWARD).mark("step", *times, label="Adam")
    assert phases_of(run).steps.total == total
