"""Jobs on GPUs that hang or are killed, through the real command."""

import time

import pytest

import gpuwatch
from support.cases import CASES, mistake
from support.lab import torchrun


def diagnose(lab):
    return gpuwatch.load(lab.folder / "out").diagnosis


def test_a_stuck_process_has_its_stall_in_the_ledger(lab):
    lab.gpuwatch("run", "--out", "out", "--stop-after", "25s", CASES / "stuck_on_a_queue.py")
    diagnosis = diagnose(lab)
    (gpu,) = diagnosis.devices
    assert mistake("stuck_on_a_queue", False, diagnosis) is None
    assert (gpu.busy_share < 0.4, gpu.idle_by_cause["hang"] > 0.6, "wind-down" in gpu.ledger) == (True, True, False)
    assert sum(gpu.ledger.values()) == pytest.approx(1) == gpu.busy_share + sum(gpu.idle_by_cause.values())


def test_sigkill(lab):
    assert lab.gpuwatch("run", "--out", "out", CASES / "killed_as_host_memory_grows.py").returncode == -9
    diagnosis = diagnose(lab)
    assert mistake("killed_as_host_memory_grows", False, diagnosis) is None
    assert any("own memory grew" in fact for fact in diagnosis.findings[0].evidence)
    assert "ran out of memory" not in diagnosis.headline  # the host had plenty


FULL_QUEUE = """
import signal, torch.distributed as dist
signal.signal(signal.SIGTERM, lambda *_: None)  # as Lightning does, to stop after the step
RANK = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
net = nn.parallel.DistributedDataParallel(mlp().cuda()); optimizer = sgd(net)
rows = torch.rand(8, 8, device="cuda")
for step in range(100):
    while RANK == 1 and step == 50:
        time.sleep(3600)
    learn(optimizer, net(rows))
    for _ in range(2000 * (step == 50)):
        rows = rows * 2
"""


@pytest.mark.parametrize("keeps_lock", ["0", "1"])
def test_a_rank_that_spins_on_a_full_queue_hangs_and_is_stopped_in_time(lab, keeps_lock):
    script, began = lab.write(FULL_QUEUE), time.monotonic()
    like_cuda = {"SIM_GPU_SPINS": "1", "SIM_GPU_KEEPS_LOCK": keeps_lock}
    lab.gpuwatch("run", "--out", "out", "--stop-after", "25s", "--", *torchrun(2), script, gpus=2, env=like_cuda)
    assert time.monotonic() - began < 25 + 15  # without the check for a hang, it would take 30 s more
    (finding,) = diagnose(lab).findings
    assert (finding.id, "sleep(3600)" in script.read_text().splitlines()[finding.location.line - 1]) == ("hang", True)
    assert any("Rank 0: waiting for its GPU" in fact and "rows * 2" in fact for fact in finding.evidence)
    assert "Backward passes that reduce gradients: 50 on rank 1 and 51 on rank 0." in finding.evidence
    assert not lab.command("pgrep", "-f", script).stdout


@pytest.mark.parametrize("stream", ["torch.cuda.current_stream()", "torch.cuda.Stream()"], ids=["sampled", "unseen"])
def test_waiting_for_a_gpu_that_computes_is_no_hang(lab, stream):
    source = f"""
    from support.kernels import kernel
    net = mlp().cuda(); optimizer = sgd(net)
    for _ in range(10):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    with torch.cuda.stream({stream}):
        kernel(100)
    torch.cuda.synchronize()
    """
    run = lab.run(source, gpus=1, timeout=14)
    assert (run.diagnosis.outcome, run.faults) == ("stopped", [])
