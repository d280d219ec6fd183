"""The planted-fault scripts on torch's real CUDA code, graded against the simulator's own account."""

import pytest

import gpuwatch
from sim_gpu import truth
from support.cases import CASES, mistake, read_cases

pytestmark = pytest.mark.realtime


def run_case(lab, name, fixed):
    case = read_cases()[name]
    return lab.run(
        CASES / f"{name}.py", *["--fixed"] * fixed, gpus=case["gpus"], ranks=case.get("ranks", 0), timeout=200
    )


def both_twins(*groups):
    cases = read_cases(*groups)
    return [(name, fixed) for name, case in cases.items() for fixed in (False, True) if "finding" in case or not fixed]


def test_gpuwatch_run_says_why_gpu_1_sat_idle_from_nvml_and_the_hooks_together(lab):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(4096)
        def forward(self, rows):
            return self.body(rows)
    net = nn.DataParallel(Net()).cuda(); optimizer = sgd(net)
    rows = torch.rand(8192, 4096, device="cuda")
    for _ in range(100):
        learn(optimizer, (net if FIXED else net.module.body)(rows))
        torch.cuda.synchronize()
    """
    done = lab.gpuwatch("run", "--out", "out", "--fail-on", "warning", lab.write(source), gpus=2)
    report = lab.findings()
    (finding,), (working, idle) = report["findings"], report["devices"]
    assert (done.returncode, report["virtual"], finding["id"]) == (10, False, "wrapper-bypassed")
    assert "GPU 1 got no work. DataParallel was bypassed" in done.stderr
    assert any(
        "GPU 1 held 0 bytes and read 0% for the whole run, and none of the" in each for each in finding["evidence"]
    )
    assert (working["busy_share"] > 0.9, idle["idle_by_cause"]) == (True, {"wrapper-bypassed": 1})

    assert lab.gpuwatch("run", "--out", "fixed", "--fail-on", "warning", "train.py", "--fixed", gpus=2).returncode == 0
    comparison = lab.gpuwatch("compare", "out", "fixed").stdout
    assert comparison.startswith("`wrapper-bypassed` is fixed. Throughput is 1.")


@pytest.mark.parametrize(("name", "fixed"), both_twins("placement", "distributed"))
def test_placement(lab, name, fixed):
    run, case = run_case(lab, name, fixed), read_cases()[name]
    assert mistake(name, fixed, run.diagnosis) is None
    assert any(run.codes) == (not fixed and bool(case.get("crashes") or case.get("crashes_with_nccl")))


@pytest.mark.parametrize(("name", "fixed"), both_twins("timing"))
def test_timing(lab, name, fixed):
    run = run_case(lab, name, fixed)
    assert mistake(name, fixed, run.diagnosis) is None
    assert abs(truth.busy_error(run.path.with_suffix(".truth"), gpuwatch.load(run.path))) <= 5
