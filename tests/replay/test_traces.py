"""Real H100 readings through the real analysis, against CUPTI's account of the same runs."""

import functools
import re

import pytest

import gpuwatch
from gpuwatch.analysis.compare import compare
from gpuwatch.recording.facts import GpuProcess, GpuProcessList
from support.cases import CASES, read_cases
from support.replay import FAULTY, HEALTHY, NAMES, START, read_trace, replay


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    return functools.cache(lambda name: gpuwatch.load(replay(name, tmp_path_factory.mktemp("trace"))).diagnosis)


def test_every_trace_is_here():
    assert (len(FAULTY), len(HEALTHY)) == (7, 10)


@pytest.mark.parametrize("name", FAULTY)
def test_the_fault_and_its_line_come_first(diagnose, name):
    case, findings = read_cases()[name], diagnose(name).findings
    assert [finding.id for finding in findings] == [case["finding"]]
    line = (CASES / f"{name}.py").read_text().splitlines()[findings[0].location.line - 1]
    assert any(text in line for text in case["lines"])
    assert all(word in findings[0].fix for word in case.get("names", []))


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_runs_are_judged_healthy(diagnose, name):
    diagnosis = diagnose(name)
    assert (diagnosis.findings, diagnosis.notes) == ([], [])
    assert diagnosis.headline.startswith("No fault found")


@pytest.mark.parametrize("name", NAMES)
def test_the_busy_share_is_close_to_cuptis(diagnose, name):
    truth, gpu = read_trace(name)["summary"], diagnose(name).devices[0]
    expected = truth["cupti_kernel_share"] + truth["cupti_copy_share"] * (name == "pageable_copy.fixed")
    assert gpu.busy_share == pytest.approx(expected, abs=0.10 if name == "pageable_copy" else 0.05)
    assert gpu.busy_share + sum(gpu.idle_by_cause.values()) == pytest.approx(1)
    assert sum(gpu.ledger.values()) == pytest.approx(1)
    assert gpu.ledger["start-up"] > 0.3


@pytest.mark.parametrize("name", FAULTY)
def test_nearly_all_idle_time_has_a_cause(diagnose, name):
    idle = diagnose(name).devices[0].idle_by_cause
    assert idle.get("unexplained", 0) <= 0.1 * sum(idle.values())
    assert idle[read_cases()[name]["finding"]] >= 0.85 * sum(idle.values())


@pytest.mark.parametrize(
    "name", ["slow_dataset", "workers_restart_each_epoch", "python_metric_each_step", "item_per_element"]
)
def test_the_predicted_gain_is_what_the_fix_gained(diagnose, name):
    def step_seconds(trace):
        return (trace["steps"][-1] - trace["steps"][2]) / (len(trace["steps"]) - 3)

    gained = step_seconds(read_trace(name)) / step_seconds(read_trace(f"{name}.fixed"))
    assert diagnose(name).findings[0].speedup == pytest.approx(gained, rel=0.15)
    comparison = compare(diagnose(name), diagnose(f"{name}.fixed"))
    assert comparison.speedup == pytest.approx(gained, rel=0.03)
    assert comparison.speedup_range[0] < comparison.speedup < comparison.speedup_range[1]
    assert [finding.id for finding in comparison.fixed] == [read_cases()[name]["finding"]]


def test_the_pace_is_the_gpus_when_the_host_runs_ahead(diagnose):
    # Its marks average 25 ms apart.
    assert diagnose("pageable_copy.fixed").pace.step_seconds == pytest.approx(0.035, rel=0.05)


def test_a_slow_dataset_is_told_in_full(diagnose):
    diagnosis = diagnose("slow_dataset")
    assert re.fullmatch(
        r"GPU 0 was idle 5\d% of the time, nearly all of it at slow_dataset.py:36 waiting for a DataLoader with no workers.",  # noqa: E501
        diagnosis.headline,
    )
    # These samples all landed on line 20, where the GIL was released. The time goes into the two lines before it.
    assert not any("slow_dataset.py:20" in line for line in diagnosis.findings[0].evidence)
    loop = diagnosis.groups[0].idle_flame.children[0]
    assert (loop.label, loop.cause) == ("<module> (slow_dataset.py:36)", "input-starved")


def test_respawns_show_as_stalls_on_the_timeline(diagnose):
    stalls = diagnose("workers_restart_each_epoch").groups[0].track.stalls
    assert [cause for _, _, cause in stalls] == ["worker-respawn"] * 7


def test_a_run_compared_with_itself_shows_no_gain(diagnose):
    comparison = compare(diagnose("item_per_element.fixed"), diagnose("item_per_element.fixed"))
    assert comparison.headline == "No finding changed. Throughput is the same, within the noise."


def test_another_process_that_is_idle_leaves_the_busy_share_as_it_was(diagnose, tmp_path):
    processes = GpuProcessList(
        time=START, nvml_index=0, processes=[GpuProcess(1, 2 << 30, ours=True), GpuProcess(99, 1 << 29, ours=False)]
    )
    diagnosis = gpuwatch.load(replay("slow_dataset", tmp_path, processes)).diagnosis
    assert diagnosis.devices[0].busy_share == diagnose("slow_dataset").devices[0].busy_share
    assert [(each.id, each.severity) for each in diagnosis.findings[1:]] == [("other-process", "info")]
