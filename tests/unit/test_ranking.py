"""Which findings are kept, and in which order."""

import itertools

import pytest

from gpuwatch.analysis.diagnosis import Finding, Location
from gpuwatch.analysis.measured_run import MeasuredRun
from gpuwatch.analysis.recorded.job import Job
from gpuwatch.analysis.rules import ranking
from gpuwatch.analysis.rules.ranking import find_all, root_causes
from gpuwatch.analysis.rules.registry import Family, Rule, all_rules
from gpuwatch.recording import sources
from gpuwatch.recording.facts import Missing
from support.builder import Builder


def finding(id="", gpus=1, line=1, **more):
    texts = {"severity": "warning", "title": f"title of {id}", "evidence": [], "fix": f"fix of {id}"}
    devices = [f"cuda:{index}" for index in range(gpus)]
    return Finding(id=id, location=Location("train.py", line), **texts | {"devices": devices} | more)


def ranked(*findings):
    return [each.id for each in root_causes(list(findings))]


def test_a_finding_gives_way_to_a_more_exact_one_even_if_it_costs_more():
    starved = finding("input-starved", share=0.6)
    assert ranked(starved, finding("cpu-limited", share=0.1)) == ["cpu-limited"]
    assert ranked(starved, finding("host-work", share=0.1)) == ["input-starved", "host-work"]


def test_rules_give_way_only_to_rules_that_exist_and_never_in_a_circle():
    remaining = {id: set(rule.gives_way_to) for id, rule in all_rules().items()}
    assert set().union(*remaining.values()) <= set(remaining)
    while free := [id for id, others in remaining.items() if others.isdisjoint(remaining)]:
        remaining = {id: others for id, others in remaining.items() if id not in free}
    assert remaining == {}


def test_harm_comes_first_and_then_the_gpu_time_that_is_lost():
    expected = [
        finding("unregistered-tensor", explains_crash=True, share=0.01),
        finding("killed", explains_crash=True, gpus=8, share=1.0),
        finding("hang", share=0.01),
        finding("gradients-not-synced", corrupts_training=True),
        finding("slow-copy", share=0.1, measurements={"gpus_lost": 3}),
        finding("host-sync", gpus=4, share=0.3),  # 1.2 GPUs
        finding("cuda-unavailable", severity="critical"),  # with no share, it counts as 1 GPU
        finding("host-work", severity="critical", share=0.9),
        finding("throttled"),  # and a warning counts as 0.05
        finding("gc-pause", share=0.04),
        finding("other-process", severity="info", gpus=8, share=1.0),
    ]
    for pair in itertools.combinations(expected, 2):
        assert ranked(*reversed(pair)) == [each.id for each in pair]


def test_a_rule_that_asks_to_be_last_comes_after_cheaper_faults_and_before_information():
    findings = finding("other-process", severity="info"), finding("not-parallelized", 7, share=1.0), finding("gc-pause")
    assert ranked(*findings) == ["gc-pause", "not-parallelized", "other-process"]


def test_a_stall_on_one_rank_is_merged_into_the_straggler_that_it_makes():
    stall = finding("input-starved", share=0.5, diff="its diff")
    (kept,) = root_causes([stall, finding("straggler", gpus=4, share=0.4)])
    assert (kept.id, kept.evidence) == ("straggler", ["title of input-starved"])
    assert (kept.fix, kept.diff) == ("fix of input-starved", "its diff")


def test_a_straggler_keeps_its_own_fix_for_host_work():
    (kept,) = root_causes([finding("host-work", share=0.5), finding("straggler", gpus=4, share=0.4)])
    assert (kept.id, kept.fix) == ("straggler", "fix of straggler")


@pytest.mark.parametrize(("waiting", "kept"), [(0.2, "input-starved"), (0.4, "straggler")], ids=["at once", "in turn"])
def test_a_stall_on_all_ranks_is_the_finding_if_they_have_it_at_once(waiting, kept):
    assert ranked(finding("input-starved", gpus=4, share=0.5), finding("straggler", gpus=4, share=waiting)) == [kept]


def test_a_stall_on_another_line_is_not_merged():
    stall, straggler = finding("input-starved", share=0.5, line=2), finding("straggler", gpus=4, share=0.4)
    assert ranked(stall, straggler) == ["straggler", "input-starved"]


@pytest.fixture
def declare(monkeypatch):
    """Declares rules that take the place of the package's, and leaves the registry alone."""
    rules = {}
    monkeypatch.setattr(ranking, "all_rules", lambda: rules)

    def add(id, find, **options):
        rules[id] = Rule(id, Family.TIMING, **options)
        rules[id].find = find

    return add


def test_processes_with_a_fault_on_the_same_line_share_one_finding(declare):
    def find(run, process):
        yield finding(devices=[f"cuda:{process.rank}"], line=9 if process.rank == 2 else 1)

    declare("mine", find, each_process=True)
    findings, _ = find_all(MeasuredRun(Job([Builder(rank=rank, world=3).train(5).build() for rank in range(3)])))
    assert [(each.id, each.devices) for each in findings] == [("mine", ["cuda:0", "cuda:1"]), ("mine", ["cuda:2"])]


def test_a_rule_that_raises_or_lacks_its_source_costs_only_its_own_findings(declare):
    declare("raises", lambda run: 1 / 0)
    declare("lacks", lambda run: [finding()], needs=(sources.LOADERS,))
    declare("sound", lambda run: [finding()], needs=(sources.STEPS,))
    findings, errors = find_all(Builder().add(Missing(what=sources.LOADERS, why="", failed=True)).train(5).measure())
    assert [each.id for each in findings] == ["sound"]
    assert {id: type(error) for id, error in errors.items()} == {"raises": ZeroDivisionError}


def test_two_rules_cannot_have_one_id():
    first = all_rules()["hang"]
    with pytest.raises(ValueError, match="hang"):
        Rule("hang", Family.ENDINGS)(lambda run: [])
    assert all_rules()["hang"] is first
