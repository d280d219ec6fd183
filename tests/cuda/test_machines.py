"""Which GPU is which, and who else is on it: NVML's account joined with CUDA's."""

import subprocess
import sys
from pathlib import Path

import pytest

import gpuwatch
from support.lab import GPUWATCH, free_port
from support.machine import Machine, NvmlDevice

TESTS = Path(__file__).parents[1]
TRAIN = """
{}
net = mlp().to({}); optimizer = sgd(net)
for _ in range(10):
    learn(optimizer, net(torch.rand(8, 8).to(net[0].weight.device)))
"""


def infos(run):
    return [finding.id for finding in run.diagnosis.findings if finding.severity == "info"]


def test_hidden_gpus_are_shown_and_never_blamed(lab):
    run = lab.run(TRAIN.format("", "'cuda'"), gpus=3, env={"CUDA_VISIBLE_DEVICES": "2"})
    assert run.diagnosis.findings == []
    assert [(gpu.label, gpu.card_index, gpu.state) for gpu in run.diagnosis.devices] == [
        ("cuda:0", 2, "working"),
        ("card:0", 0, "hidden"),
        ("card:1", 1, "hidden"),
    ]


def test_readings_follow_the_uuid_under_any_order(lab):
    machine = Machine(
        [
            NvmlDevice(0, memory=100, percent=0),
            NvmlDevice(1, memory=200, percent=0),
            NvmlDevice(2, memory=300, percent=0),
        ]
    )
    run = lab.run(
        TRAIN.format("time.sleep(0.5)", "'cuda'"), gpus=3, env={"CUDA_VISIBLE_DEVICES": "2,0"}, machine=machine
    )
    assert [(gpu.label, gpu.memory_peak >> 20) for gpu in run.diagnosis.devices] == [
        ("cuda:0", 300),
        ("cuda:1", 100),
        ("card:1", 200),
    ]
    finding = run.only("not-parallelized")
    assert "GPU 1 held 100 MiB and read 0% for the whole run, and none of the 40 module calls" in finding.evidence[0]
    idle = run.diagnosis.devices[1]
    assert (idle.busy_share, idle.idle_by_cause) == (0, {"not-parallelized": 1})


def test_cuda_and_nvidia_smi_disagree(lab):
    machine = Machine([NvmlDevice(1, "Slow GPU"), NvmlDevice(0, "Fast GPU")])
    run = lab.run(TRAIN.format("", "'cuda:0'"), machine=machine)
    run.only("device-order", says=["`cuda:0` is nvidia-smi's GPU 1", "Fast GPU", "PCI_BUS_ID"])


def test_gpus_that_others_hold_are_not_free(lab):
    machine = Machine([NvmlDevice(0), NvmlDevice(1, percent=97, processes=[(4_000_000, 30_000)])])
    run = lab.run(TRAIN.format("time.sleep(0.5)", "'cuda'"), machine=machine)
    assert run.is_healthy()
    assert sorted(infos(run)) == ["not-parallelized", "other-process"]
    assert run.diagnosis.devices[1].idle_by_cause == {"other-process": 1}


def test_our_own_context_under_a_hosts_pid_is_no_stranger(lab):
    run = lab.run(TRAIN.format("", "'cuda'"), gpus=1, machine=Machine([NvmlDevice(0, processes=[(4_000_000, 530)])]))
    assert run.diagnosis.findings == []


def test_a_model_that_needs_several_gpus_is_not_told_to_use_ddp(lab):
    source = """
    front, back = mlp().to(0), mlp().to(1); optimizer = sgd(front, back)
    ballast = [torch.empty(3 << 29, device=index) for index in range(2)]
    for _ in range(10):
        learn(optimizer, back(front(torch.rand(8, 8).to(0)).to(1)))
    """
    (finding,) = lab.run(source, env={"SIM_GPU_MIB": "9000"}).diagnosis.findings
    assert (finding.id, finding.severity) == ("devices-take-turns", "info")
    assert "50% is the ceiling" in finding.fix
    assert "DistributedDataParallel" not in finding.fix


def test_a_driver_that_is_too_old(lab):
    too_old = Machine([NvmlDevice(0)], driver_cuda=12040)
    run = lab.run(TRAIN.format("time.sleep(0.2)", "'cpu'"), gpus=1, machine=too_old)
    assert run.only("cuda-unavailable", says=["driver is too old"]).severity == "critical"


NEIGHBOUR = """
import ctypes, sys, time
driver = ctypes.CDLL("libcuda.so.1")
driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
print(flush=True)
while True:
    if sys.argv[1] == "works":
        driver.simLaunchKernel(None, ctypes.c_double(0.01)), driver.cudaDeviceSynchronize()
    else:
        time.sleep(1)
"""
STEPS = """
from support.kernels import kernel
net = mlp().cuda(); optimizer = sgd(net)
for _ in range(100):
    learn(optimizer, net(torch.rand(8, 8, device="cuda")))
    with torch.cuda.stream(torch.cuda.Stream() if "--unseen" in sys.argv else None):
        kernel(0.02)
time.sleep(0.1)  # torch can abort at exit if its autograd thread is still at work
"""
WITHOUT_USE_BY_PROCESS = "import pynvml; del pynvml.nvmlDeviceGetProcessUtilization"


@pytest.mark.parametrize("by_process", [True, False], ids=["by-process", "beside-the-run"])
@pytest.mark.parametrize("neighbour", ["works", "idles"])
def test_a_neighbour_is_blamed_only_if_it_works(lab, neighbour, by_process):
    lab.write("" if by_process else WITHOUT_USE_BY_PROCESS, "site/sitecustomize.py", prelude="")
    machine = lab.environment() | {"PYTHONPATH": f"{lab.folder / 'site'}:{TESTS}"}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, neighbour], env=machine, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        lab.gpuwatch("run", "--out", "out", lab.write(STEPS), *["--unseen"] * (neighbour == "idles"), env=machine)
        other.kill()
    report = lab.findings()
    (finding,) = report["findings"]
    assert (finding["id"], f"PID {other.pid}" in finding["evidence"][0]) == ("other-process", True)
    if neighbour == "works":
        assert finding["severity"] == "warning"
        assert ("during this run" if by_process else "just after this run") in finding["evidence"][0]
    else:
        assert (finding["severity"], report["devices"][0]["busy_share"] > 0.9) == ("info", True)


@pytest.mark.parametrize(
    "listed",
    [
        {"names": {4_000_001: "/usr/bin/nvidia-cuda-mps-server"}, "use": {4_000_001: 99}},
        {"desktop": [4_000_001], "use": {4_000_000: 97, 4_000_001: 2}},
        {"desktop": [4_000_001]},
    ],
    ids=["mps-server", "desktop", "desktop-with-no-account"],
)
def test_the_mps_server_and_desktop_programs_are_no_neighbours(lab, listed):
    processes = [(4_000_000, 530), (4_000_001, 30)]
    gpus = [NvmlDevice(0, percent=100, processes=processes, **listed), NvmlDevice(1, processes=processes[1:], **listed)]
    run = lab.run(STEPS, machine=Machine(gpus))
    assert [(finding.id, finding.severity) for finding in run.diagnosis.findings] == [("not-parallelized", "warning")]


ONLY_ITS_OWN_GPU = """
import os, pynvml
task, handle = int(os.environ["SLURM_PROCID"]), pynvml.nvmlDeviceGetHandleByIndex
pynvml.nvmlDeviceGetCount, pynvml.nvmlDeviceGetHandleByIndex = lambda: 1, lambda index: handle(task)
"""


def test_srun_with_one_gpu_for_each_task(lab):
    """A cgroup hides the other GPUs, so both CUDA and NVML call each task's own GPU number 0."""
    lab.write(ONLY_ITS_OWN_GPU, "site/sitecustomize.py", prelude="")
    source = """
    import ctypes
    ctypes.CDLL(None).setenv(b"CUDA_VISIBLE_DEVICES", os.environ["RANK"].encode(), 1)  # as a cgroup, unseen by Python
    torch.distributed.init_process_group("nccl")
    net = nn.parallel.DistributedDataParallel(mlp().cuda()); optimizer = sgd(net)
    for _ in range(5):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    torch.distributed.destroy_process_group()
    """
    job = lab.environment(2) | {"PYTHONPATH": str(lab.folder / "site"), "CUDA_VISIBLE_DEVICES": "0"}
    job |= {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "WORLD_SIZE": "2"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [*GPUWATCH, "run", "--out", "out", lab.write(source)]
    tasks = [subprocess.Popen(command, cwd=lab.folder, env=job | {"RANK": n, "SLURM_PROCID": n}) for n in "01"]
    assert [task.wait(120) for task in tasks] == [0, 0]
    diagnosis = gpuwatch.load(lab.folder / "out").diagnosis
    assert (diagnosis.findings, [gpu.ranks for gpu in diagnosis.devices]) == ([], [[0], [1]])
