"""How the samples of a GPU's queue and NVML's readings are joined. Each run has 8 s of steady training."""

import pytest

from gpuwatch.analysis.gpus.gpu import OthersWork
from gpuwatch.analysis.timing.idle_time import idle_seconds
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Missing
from support.builder import FORWARD, INTERVAL, LOGGING, Builder


def steady_idle_seconds(builder, others_work=None):
    run = builder.measure()
    (gpu,), (samples,) = run.inventory.gpus, run.samples.values()
    gpu.others_work = others_work
    idle = idle_seconds(samples, gpu)
    return None if idle is None else pytest.approx(float(idle[samples.steady].sum()), abs=1e-4)


def half_idle(frames=LOGGING, **sampled):
    return Builder().train(10, frames, 0.5, **sampled)


def test_without_nvml_the_queue_decides():
    assert steady_idle_seconds(half_idle()) == 4


@pytest.mark.parametrize("percent", [25, 50, 70])
def test_samples_that_came_on_time_count_for_more_than_nvml(percent):
    assert steady_idle_seconds(half_idle().utilization(percent)) == 4


def test_nvml_decides_if_it_saw_far_more_work_than_the_queue():
    assert steady_idle_seconds(half_idle().utilization(90)) == 0.8


def test_nvml_decides_if_the_queue_never_had_work():
    assert steady_idle_seconds(Builder().train(10, LOGGING, 1).utilization(20)) == 6.4


@pytest.mark.parametrize(("percent", "seconds"), [(70, 2.4), (50, 4), (25, 4)])
def test_while_the_host_launches_the_queue_is_only_an_upper_bound(percent, seconds):
    assert steady_idle_seconds(half_idle(FORWARD).utilization(percent)) == seconds


@pytest.mark.parametrize(("percent", "seconds"), [(100, 0), (75, 2), (10, 4)])
def test_time_that_samples_waited_for_the_gil_is_idle_as_far_as_nvml_says(percent, seconds):
    assert steady_idle_seconds(half_idle(idle=False, late=INTERVAL).utilization(percent)) == seconds


def test_nvml_is_not_used_while_another_process_works_on_the_gpu():
    others_work = OthersWork(1.0, "during")
    assert steady_idle_seconds(half_idle().utilization(100), others_work) == 4
    assert steady_idle_seconds(Builder().train(10, LOGGING, 1).utilization(100), others_work) is None


def test_a_queue_that_was_not_sampled_gives_no_answer():
    assert steady_idle_seconds(half_idle(polled=False).utilization(50)) is None
    assert steady_idle_seconds(half_idle().add(Missing(what=sources.QUEUE, why="it raised", failed=True))) is None
