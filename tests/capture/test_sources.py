"""Each source starts and fails by itself, and a run that was not recorded is never called healthy or idle."""

import sys

import pytest

import gpuwatch
from gpuwatch.capture.core import internals

BOTH_GPUS = """
net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
for rows in DataLoader(torch.rand(160, 8), 8):
    learn(optimizer, net(rows.cuda()))
    time.sleep(0.01)
print("trained")
"""
RENAME = """
from gpuwatch.capture.core import internals
internals.{0}.path = internals.{0}.path.replace("_cuda_", "_") + "_renamed"
"""
OPTIONAL = ("EXPORT_STARTS",)  # torch itself has it only in some versions
NEED_RANKS = (
    "DDP_PRE_FORWARD",
    "DDP_SYNC_BUFFERS",
    "BACKWARD_STARTS",
    "ITERATOR_BUILT",
    "ITERATOR_RESET",
    "NEXT_INDICES",
)
NEED_NCCL = ("AUTOGRAD_ENGINE",)  # tests/cuda/test_nccl.py renames it
PRIVATE = [name for name, value in vars(internals).items() if isinstance(value, internals.Private)]


@pytest.mark.parametrize("name", [name for name in PRIVATE if name not in OPTIONAL + NEED_RANKS + NEED_NCCL])
def test_a_renamed_name_costs_its_sources_and_the_claim_of_health(lab, name):
    run = lab.run(BOTH_GPUS, before="torch.version.cuda = '13.0'" + RENAME.format(name))
    diagnosis, tables = run.diagnosis, gpuwatch.load(run.path).tables
    assert (run.codes, run.stdout, run.faults) == ([0], "trained\n", [])
    assert "_renamed`" in run.stderr
    assert len(tables["probes"]) > 10
    assert name == "SET_EVAL_FRAME" or tables["steps"]["step"].max() == 20
    assert "idle" not in [gpu.state for gpu in diagnosis.devices]
    if name != "REPLICA_FAILED":  # which only explains a crash
        assert diagnosis.headline.startswith("gpuwatch cannot say if this run is healthy. The recording lacks")
        assert "_renamed`" in diagnosis.headline


@pytest.mark.parametrize("name", NEED_RANKS)
def test_a_renamed_name_of_ddp_raises_no_false_alarm(lab, name):
    source = """
    torch.distributed.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(mlp()); optimizer = sgd(net)
    for _ in range(8):
        learn(optimizer, net(torch.rand(8, 8)))
    time.sleep(0.1)
    """
    run = lab.run(source, gpus=0, ranks=2, before=RENAME.format(name))
    assert (run.codes, run.faults, "_renamed`" in run.diagnosis.unjudged[0]) == ([0, 0], [], True)


def test_the_sources_that_remain_still_find_their_faults(lab):
    run = lab.run(BOTH_GPUS.replace("net(rows", "net.module(rows"), before=RENAME.format("NEXT_BATCH"))
    run.only("wrapper-bypassed")
    assert "data loaders" in run.diagnosis.unjudged[0]


@pytest.mark.parametrize(
    ("sabotage", "missing"),
    [
        ("import gpuwatch.capture.modules.call_sites as calls; calls._work = None", "Module calls"),
        ("import gpuwatch.capture.stack_sampler as sampler; sampler._current_frames = None", "Stack samples"),
    ],
    ids=["hook", "sampler"],
)
def test_an_error_during_the_run_costs_one_warning(lab, sabotage, missing):
    run = lab.run(BOTH_GPUS + sabotage + BOTH_GPUS)
    assert (run.codes, run.stdout, run.stderr.count("\n")) == ([0], "trained\n" * 2, 1)
    assert any(line.startswith(missing) for line in run.diagnosis.not_measured)
    assert run.diagnosis.devices[0].module_calls >= 20
    assert lab.gpuwatch("report", run.path, "--fail-on", "critical").returncode == 2


def test_a_python_that_lacks_gpuwatchs_packages(lab):
    lab.write("raise ModuleNotFoundError(name='msgspec')", "other/msgspec.py", prelude="")
    command = ["sh", "-c", f"PYTHONPATH=$PYTHONPATH:other {sys.executable} {lab.write(BOTH_GPUS)}"]
    done = lab.gpuwatch("run", "--virtual-gpus", 2, "--fail-on", "critical", "--out", "out", "--", *command)
    report = lab.findings()
    assert (done.returncode, done.stdout, "no work" in done.stderr) == (2, "trained\n", False)
    assert report["headline"].startswith("This run was not recorded: the script's Python has no `msgspec`.")
    assert [gpu["state"] for gpu in report["devices"]] == ["unknown"] * 2


def test_a_rocm_build_is_told_plainly(lab):
    run = lab.run("mlp()(torch.rand(8))", gpus=0, before="torch.version.hip = '6.4'")
    assert ("ROCm" in run.stderr, run.diagnosis.findings) == (True, [])
    assert "ROCm, and gpuwatch supports only NVIDIA GPUs" in run.diagnosis.headline


@pytest.mark.parametrize(("version", "untested"), [("2.6.0a0+nv25.01", False), ("2.17.0.dev1", True), ("3.0", True)])
def test_an_untested_torch_is_named(lab, version, untested):
    run = lab.run("mlp()(torch.rand(8))", gpus=0, before=f"torch.__version__ = '{version}'")
    assert (f"torch {version} is untested" in run.stderr, version in str(run.diagnosis.notes)) == (untested, untested)


def test_doctors_test_fails_without_a_gpu(lab):
    done = lab.gpuwatch("doctor", "--test", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "FAIL  A usable GPU" in done.stdout) == (1, True)


def test_a_process_that_leaves_before_its_first_write_is_not_called_idle(lab):
    diagnosis = lab.run("mlp().cuda()(torch.rand(8).cuda())\nos._exit(0)").diagnosis
    assert diagnosis.headline.startswith("This run was not recorded")
    assert [gpu.state for gpu in diagnosis.devices] == ["unknown"] * 2


def test_a_window_that_opens_deep_in_a_recursion_costs_no_source(lab):
    source = """
    hooks = sys.modules["gpuwatch.capture.session"].current.sources._hooks
    class Nested(nn.Module):
        def forward(self, x, depth):
            if depth == 2:
                hooks._open(100)
            return self(x, depth - 1) if depth else x
    Nested()(torch.ones(1), 215)
    """
    run = lab.run(source)
    assert (run.codes, run.stderr) == ([0], "")
