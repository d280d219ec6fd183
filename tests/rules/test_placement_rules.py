"""Faults in where the model sits and in what CUDA sees, each beside a healthy look-alike."""

import pynvml
import pytest

from support.machine import NO_DRIVER, Machine, NvmlDevice

TRAIN = """
{}
net = mlp().to({}); optimizer = sgd(net)
for _ in range(10):
    learn(optimizer, net(torch.rand(8, 8).to(net[0].weight.device)))
"""


def infos(run):
    return [finding.id for finding in run.diagnosis.findings if finding.severity == "info"]


def test_one_of_four_gpus(lab):
    run = lab.run(TRAIN.format("", "'cuda'"), gpus=4)
    assert run.only("not-parallelized", "net(torch", ["--nproc-per-node 4"]).devices == ["cuda:1", "cuda:2", "cuda:3"]


@pytest.mark.parametrize(("setup", "device"), [("", "'cuda:0'"), ("", "1"), ("torch.cuda.set_device(0)", "'cuda'")])
def test_a_chosen_index_is_only_information(lab, setup, device):
    run = lab.run(TRAIN.format(setup, device))
    assert run.is_healthy()
    assert infos(run) == ["not-parallelized"]


def test_an_idle_gpu_that_no_rule_explains_is_said_to_be_unexplained(lab):
    source = """
    nets = [mlp().to(index) for index in range(2)]; optimizer = sgd(*nets)
    for _ in range(10):
        for index, net in enumerate(nets):
            learn(optimizer, net(torch.rand(8, 8).to(index)))
    """
    diagnosis = lab.run(source, gpus=3).diagnosis
    assert diagnosis.findings == []
    assert diagnosis.headline == "GPU 2 got no work, and gpuwatch cannot tell why."
    assert "None of the 80 module calls" in diagnosis.devices[2].sentence


def test_separate_models_take_turns(lab):
    source = """
    encoder, decoder = mlp().to(0), mlp().to(1); optimizer = sgd(encoder, decoder)
    for _ in range(10):
        x = torch.rand(8, 8)
        first = encoder(x.to(0))
        second = decoder((x if FIXED else first).to(1))
        learn(optimizer, second + first.to(1))
    """
    lab.broken_and_fixed(source, "devices-take-turns", "decoder(", ["50%"])


def test_micro_batches_are_a_pipeline(lab):
    source = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = nn.ModuleList(mlp().to(index) for index in range(3))
        def through(self, x):
            for index, stage in enumerate(self.stages):
                x = stage(x.to(index))
            return x
        def forward(self, x):
            return torch.cat([self.through(part) for part in x.chunk(4 if FIXED else 1)])
    net = Net(); optimizer = sgd(net)
    for _ in range(10):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    lab.broken_and_fixed(source, "devices-take-turns", "net(torch", ["`stages.2` on GPU 2", "33%"], gpus=3)


def test_a_feature_extractor_left_on_the_cpu(lab):
    source = """
    extractor, head = mlp(64).to("cuda" if FIXED else "cpu"), nn.Linear(64, 2).cuda(); optimizer = sgd(head)
    for _ in range(10):
        with torch.no_grad():
            features = extractor(torch.rand(8, 64, device=extractor[0].weight.device))
        learn(optimizer, head(features.cuda()))
    """
    lab.broken_and_fixed(source, "model-on-cpu", "extractor(", gpus=1)


def test_transforms_and_small_helpers_belong_on_the_cpu(lab):
    source = """
    net, gate, pool = mlp(64).cuda(), nn.Linear(2, 2), nn.AvgPool1d(64); optimizer = sgd(net)
    for _ in range(10):
        gate(torch.rand(1, 2))
        learn(optimizer, net(pool(torch.rand(8, 4096)).cuda()))
    """
    assert lab.run(source, gpus=1).is_healthy()


def test_a_wrapper_around_a_model_on_the_cpu(lab):
    run = lab.run("nn.DataParallel(mlp())(torch.rand(8, 8).cuda())")
    assert run.only("model-on-cpu", "nn.DataParallel").explains_crash


AUTOMATIC = "'cuda' if torch.cuda.is_available() else 'cpu'"


@pytest.mark.parametrize("mask", ["", "-1", "7"])
def test_a_mask_that_selects_nothing(lab, mask):
    run = lab.run(TRAIN.format("", AUTOMATIC), env={"CUDA_VISIBLE_DEVICES": mask})
    run.only("cuda-unavailable", says=[f'CUDA_VISIBLE_DEVICES="{mask}"'])


def test_no_gpu_is_only_information(lab):
    run = lab.run(TRAIN.format("time.sleep(0.2)", "'cpu'"), gpus=0, machine=NO_DRIVER)
    assert run.is_healthy()
    assert "no NVIDIA driver" in run.diagnosis.headline
    assert run.diagnosis.devices == []


SET_MASK = 'os.environ["CUDA_VISIBLE_DEVICES"] = "1"'


def test_the_mask_is_set_too_late(lab):
    run = lab.run(TRAIN.format(f"use_cuda = torch.cuda.is_available()\n{SET_MASK}", "'cuda'"))
    finding = run.only("mask-too-late", SET_MASK, ["use_cuda = torch.cuda.is_available()"])
    assert f"train.py:{finding.location.line - 1}" in finding.evidence[0]


@pytest.mark.parametrize(
    ("setup", "gpus"),
    [
        (f"torch.cuda.device_count()\n{SET_MASK}", 2),
        (f"torch.cuda.is_available()\n{SET_MASK}\nimport subprocess; subprocess.run(['true'])", 1),
        ('torch.cuda.is_available()\nos.environ["CUDA_VISIBLE_DEVICES"] = "0"', 1),
    ],
    ids=["in-time", "for-a-child", "same-gpus"],
)
def test_a_mask_that_does_no_harm(lab, setup, gpus):
    assert lab.run(TRAIN.format(setup, "'cuda'"), gpus=gpus).is_healthy()


def test_a_cpu_build_beside_a_gpu(lab):
    run = lab.run(TRAIN.format("time.sleep(0.2)", "'cpu'"), gpus=0, machine=Machine([NvmlDevice(0)]))
    assert run.only("cuda-unavailable", says=["CPU-only build"]).severity == "critical"


@pytest.mark.realtime
def test_a_dry_run_shows_host_time_and_claims_nothing_of_a_gpu(lab):
    source = """
    def fetch(rows):
        time.sleep(0.05)  # the hot line
        return torch.rand(8, 8)
    net = mlp().cuda(); optimizer = sgd(net)
    for batch in DataLoader(range(35), collate_fn=fetch):
        learn(optimizer, net(batch.cuda()))
    """
    run = lab.run(source, gpus=1)
    diagnosis = run.diagnosis
    assert run.is_healthy()
    assert diagnosis.host_time.activities["data loading"] > 0.7
    assert "the hot line" in diagnosis.host_time.lines[0].label
    gpu = diagnosis.devices[0]
    assert (gpu.busy_share, gpu.idle_by_cause, gpu.ledger, diagnosis.groups[0].track.utilization) == (None,) * 4


def test_a_driver_that_does_not_match_its_library_needs_a_reboot(lab):
    machine = Machine(nvml_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    run = lab.run(TRAIN.format("time.sleep(0.2)", AUTOMATIC), gpus=0, machine=machine)
    finding = run.only("cuda-unavailable", says=["Reboot"])
    assert (finding.severity, "no NVIDIA driver" in str(run.diagnosis)) == ("critical", False)


def test_nvml_that_fails_for_another_reason_is_not_called_missing(lab):
    run = lab.run(
        TRAIN.format("time.sleep(0.2)", "'cpu'"), gpus=0, machine=Machine(nvml_error=pynvml.NVML_ERROR_UNKNOWN)
    )
    assert (run.diagnosis.findings, run.diagnosis.not_measured[0].startswith("NVML: it could not start")) == ([], True)
