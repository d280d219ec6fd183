"""Which cause a GPU's idle time is given. Each run has 10 steps of 1 s, of which the last 8 are steady."""

import numpy as np
import pytest

from gpuwatch.analysis.diagnose import diagnose
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.timing.ledger import make_ledger
from gpuwatch.analysis.timing.rank_waits import Waits
from gpuwatch.recording import facts
from gpuwatch.recording.format import ANOMALY_DETECTION, ANOTHER_THREAD_SAVES
from support import builder as loop
from support.builder import Builder


def ledger_of(builder):
    return next(iter(builder.measure().ledgers.values()))


def a_quarter(cause):
    return pytest.approx({"busy": 0.75, cause: 0.25})


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        (loop.LOGGING, "host-work"),
        (loop.LOADING, "input-starved"),
        (loop.SAVING, "checkpoint-stall"),
        (loop.READING, "host-sync"),
        (loop.COPYING, "slow-copy"),
        (loop.FORWARD, "launch-bound"),
        (loop.OPTIMIZER, "launch-bound"),
        ((), "unexplained"),
    ],
)
def test_idle_time_goes_to_what_the_host_was_doing(stack, cause):
    assert ledger_of(Builder().train(10, stack, 0.25)).shares == a_quarter(cause)


def test_host_work_costs_nothing_while_the_gpu_has_work():
    assert ledger_of(Builder().train(10, loop.LOADING, 0.75, idle=False)).shares == {"busy": 1}


def test_start_up_is_left_out_of_the_shares_and_is_in_the_whole_runs_ledger():
    run = Builder().spend(4, loop.LOADING, idle=True).train(10, loop.LOGGING, 0.25).spend(2, loop.SAVING, idle=True)
    assert ledger_of(run).shares == a_quarter("host-work")
    whole = {"start-up": 6 / 16, "busy": 6 / 16, "host-work": 2 / 16, "wind-down": 2 / 16}
    assert diagnose(Job([run.build()])).devices[0].ledger == pytest.approx(whole)


@pytest.mark.parametrize(
    ("flags", "cause"), [(ANOMALY_DETECTION, "debug-mode"), (ANOTHER_THREAD_SAVES, "checkpoint-stall")]
)
def test_a_samples_flag_gives_a_more_exact_cause(flags, cause):
    assert ledger_of(Builder().train(10, loop.FORWARD, 0.25, flags=flags)).shares == a_quarter(cause)


@pytest.mark.parametrize(("stack", "cause"), [(loop.FORWARD, "debug-mode"), (loop.LOGGING, "host-work")])
def test_blocking_launches_explain_only_the_time_spent_launching(stack, cause):
    assert ledger_of(Builder().add(facts.LaunchBlocking(on=True)).train(10, stack, 0.25)).shares == a_quarter(cause)


def test_an_optimizer_on_the_cpu_is_host_work():
    run = Builder().train(10, loop.OPTIMIZER, 0.25).mark("step", 5, label="Adam", devices=[facts.CPU])
    run.mark("step", 6, label="AdamW", devices=[0])  # which shows that the GPU is in use
    assert ledger_of(run).shares == a_quarter("host-work")


@pytest.mark.parametrize(("worker_cores", "cause"), [(1.5, "cpu-limited"), (0.5, "input-starved")])
def test_loading_is_limited_by_the_cpu_only_if_the_cores_are_full(worker_cores, cause):
    run = Builder(cores=2).add(facts.Loader(id=0, stack=facts.NONE, loop_stack=facts.NONE, workers=4))
    run.train(10, loop.LOADING, 0.25)
    for second in range(10):
        run.row("cpu", second, 0.5, 4, worker_cores, 4, 0, 0)
    assert ledger_of(run).shares == a_quarter(cause)


def test_a_garbage_collection_is_taken_out_of_the_line_that_it_fell_in():
    run = Builder().train(10, loop.LOGGING, 0.5)
    for second in range(10):
        run.row("collections", second + 0.125, 0.125)
        run.row("collections", second + 0.75, 0.125)  # this one is free, since the GPU has work
    assert ledger_of(run).shares == pytest.approx({"busy": 0.5, "host-work": 0.375, "gc-pause": 0.125})


def test_waiting_for_other_ranks_comes_out_of_busy_and_idle_time_alike():
    run = Builder().train(10, loop.LOGGING, 0.5).measure()
    (alone,) = run.ledgers.values()
    waiting = np.float32(0.25) * alone.samples.seconds
    ledger = make_ledger(alone.gpu, alone.samples, alone.idle, Waits({run.lead: waiting}), run.cores(run.lead))
    assert ledger.shares == pytest.approx({"busy": 0.375, "host-work": 0.375, "waiting-on-peers": 0.25})


def test_time_in_which_only_another_gpu_of_the_process_works():
    run = Builder(gpus=2).train(10, loop.FORWARD, 0.25, idle=[0]).mark("step", 5, label="Adam", devices=[0, 1])
    assert [ledger.shares for ledger in run.measure().ledgers.values()] == [a_quarter("other-gpu"), {"busy": 1}]


@pytest.mark.parametrize(("steps", "ledgers"), [(4, 0), (5, 1)])
def test_a_run_needs_five_steps_for_a_ledger(steps, ledgers):
    assert len(Builder().train(steps).measure().ledgers) == ledgers
