"""The planted-fault scripts, graded as cases.toml says, and checked against what they did on real CUDA."""

import json
from collections import Counter

import pytest

from gpuwatch.analysis.recorded.job import Job
from gpuwatch.recording.reader import read_run
from support.cases import CASES, read_cases

GRADED = {name: case for name, case in read_cases().items() if case["group"] in ("placement", "distributed")}
ON_CUDA = [json.loads(line) for line in (CASES / "placement-on-cuda.jsonl").read_text().splitlines()]


def marked(name):
    """On a busy machine, one rank can really be late for the others."""
    return pytest.param(name, marks=[pytest.mark.realtime] if GRADED[name].get("ranks") else [])


def leaf_calls(run):
    """By rank and device. On CUDA they were counted for modules with no children."""
    counts = Counter()
    for process in Job(read_run(run.path)).processes:
        for call in (call for call in process.calls if call.work):
            counts[process.rank, f"cuda:{call.site.device}" if call.site.device >= 0 else "cpu"] += call.count
    return counts


def calls_on_cuda(name, fixed):
    rows = [row for row in ON_CUDA if (row["case"], row["fixed"]) == (name, fixed)]
    return {(row["rank"] and int(row["rank"]), device): n for row in rows for device, n in row["leaf_calls"].items()}


@pytest.mark.parametrize("name", [marked(name) for name, case in GRADED.items() if "finding" in case])
def test_the_planted_fault_is_found_at_its_line(lab, name):
    case = GRADED[name]
    run = lab.run(CASES / f"{name}.py", gpus=case["gpus"], ranks=case.get("ranks", 0))
    finding = run.only(case["finding"], says=case.get("names", []))
    assert any(text in run.line(finding.location) for text in case["lines"])
    assert any(run.codes) == finding.explains_crash == case.get("crashes", False)
    assert leaf_calls(run) == calls_on_cuda(name, fixed=False)


@pytest.mark.parametrize("name", [marked(name) for name in GRADED])
def test_the_fixed_twin_is_healthy(lab, name):
    case = GRADED[name]
    run = lab.run(CASES / f"{name}.py", "--fixed", gpus=case["gpus"], ranks=case.get("ranks", 0))
    assert run.is_healthy()
    assert leaf_calls(run) == calls_on_cuda(name, fixed="finding" in case)
