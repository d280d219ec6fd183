"""Ranks that wait for each other in torch's real ProcessGroupNCCL."""

import re
import textwrap

import pytest
import torch.distributed as dist

from gpuwatch.capture.core import internals
from gpuwatch.recording.reader import read_run

JOIN = """
import torch.distributed as dist
from support.kernels import kernel
RANK = int(os.environ["RANK"])
torch.cuda.set_device(RANK)
dist.init_process_group("nccl")
net = nn.parallel.DistributedDataParallel(mlp().cuda()); optimizer = sgd(net)
def step(seconds):
    kernel(seconds)
    learn(optimizer, net(torch.rand(8, 8, device="cuda")))
"""


def script(source):
    return JOIN + textwrap.dedent(source) + "\ntorch.cuda.synchronize()\ndist.destroy_process_group()\n"


def test_a_wait_in_nccl_has_its_own_ledger_entry(lab):
    source = """
    for _ in range(25):
        step(0.02)
        torch.cuda.synchronize()
        time.sleep(0.07 * (RANK == 0))
    """
    run = lab.run(script(source), ranks=2)
    run.only("straggler", "time.sleep(0.07", ["reads 100% busy"])
    late, waiting = run.diagnosis.devices
    assert (late.idle_by_cause["host-work"] > 0.5, waiting.idle_by_cause["waiting-on-peers"] > 0.4) == (True, True)
    assert sum(waiting.ledger.values()) == pytest.approx(1)


def test_one_rank_evaluates_while_the_other_waits(lab):
    source = """
    for epoch in range(5):
        for _ in range(16):
            step(0.02)
        with torch.no_grad():
            for _ in range(16 if RANK == 0 or FIXED else 0):
                net.module(torch.rand(8, 8).cuda())
                kernel(0.025)
        dist.barrier()
    """
    says = ["for rank 0", "share of the evaluation"]
    assert lab.broken_and_fixed(script(source), "straggler", says=says, ranks=2).share == pytest.approx(0.5, abs=0.15)


def test_ranks_that_are_late_in_turn_do_not_arrive_together(lab):
    source = """
    for number in range(40):
        time.sleep(0.08 * (number % 2 == RANK))
        step(0.01)
        torch.cuda.synchronize()
    """
    lab.run(script(source), ranks=2).only("straggler", "number % 2", ["whichever rank came last"])


def test_ranks_that_arrive_together_and_sit_in_a_collective(lab):
    source = """
    on_the_host, table = dist.new_group(backend="gloo"), torch.ones(20 << 20)
    for _ in range(40):
        step(0.01)
        dist.all_reduce(table, group=on_the_host)
    """
    assert (
        lab.run(script(source), ranks=2).only("communication-bound", "dist.all_reduce", ["in collectives"]).share > 0.3
    )


def test_traffic_that_compute_does_not_hide(lab):
    source = """
    net = nn.parallel.DistributedDataParallel(mlp(4096).cuda()); optimizer = sgd(net)
    for _ in range(40):
        learn(optimizer, net(torch.rand(8192, 4096, device="cuda")))
        torch.cuda.synchronize()
    """
    run = lab.run(script(source), ranks=2, env={"SIM_GPU_LINK_GBS": "2"})
    run.only("communication-bound", ".backward()", ["DDP's all-reduce"])
    assert [gpu.idle_by_cause["communication-bound"] > 0.5 for gpu in run.diagnosis.devices] == [True, True]
    assert lab.run(script(source), ranks=2).is_healthy()


WAYS_TO_SYNC = {
    "ddp": ("net = nn.parallel.DistributedDataParallel(net)", ""),
    "fsdp2": ("from torch.distributed.fsdp import fully_shard; fully_shard(net[0]); fully_shard(net)", ""),
    "fsdp": ("from torch.distributed.fsdp import FullyShardedDataParallel as F; net = F(net)", ""),
    "all_reduce": ("", "for p in net.parameters(): dist.all_reduce(p.grad)"),
    "async": ("", "for work in [dist.all_reduce(p.grad, async_op=True) for p in net.parameters()]: work.wait()"),
}


@pytest.mark.parametrize("way", WAYS_TO_SYNC)
def test_a_rank_with_larger_inputs_is_late_on_its_gpu_alone(lab, way):
    wrap, reduce = WAYS_TO_SYNC[way]
    source = f"""
    net = mlp(2048).cuda()
    {wrap}
    optimizer, rows = sgd(net), torch.rand(32768 if RANK else 8192, 2048, device="cuda")
    for _ in range(100):
        optimizer.zero_grad()
        loss = net(rows).square().mean()
        loss.backward()
        {reduce}
        optimizer.step()
        loss.item()
    """
    run = lab.run(script(source), ranks=2)
    run.only("straggler", "net(rows)", ["for rank 1, whose inputs are 4.0 times as large"])
    waiting, late = run.diagnosis.devices
    assert (waiting.busy_share, late.busy_share) == (pytest.approx(0.25, abs=0.08), pytest.approx(0.95, abs=0.08))


def test_extra_work_on_one_gpu_is_placed_at_the_collective_that_follows_it(lab):
    source = """
    weight = torch.zeros(8, device="cuda")
    for _ in range(50):
        step(0.02)
        kernel(0.04 if RANK else 0.001)
        dist.broadcast(weight, src=1)
    """
    lab.run(script(source), ranks=2).only("straggler", "dist.broadcast", ["for rank 1, whose GPU had more to do"])


def test_a_host_that_is_late_with_its_gpu_full_holds_nobody_up(lab):
    source = """
    for _ in range(25):
        time.sleep(0.05 * (RANK == 0))
        step(0.1)
    """
    assert lab.run(script(source), ranks=2).is_healthy()


def test_waits_that_cannot_be_timed_cost_the_claim_of_health_and_not_the_training(lab):
    rename = "from gpuwatch.capture.core import internals; internals.AUTOGRAD_ENGINE.path += '_renamed'"
    run = lab.run(script("for _ in range(60):\n    step(0.02)"), ranks=2, before=rename)
    assert (run.codes, run.faults) == ([0, 0], [])
    assert "_renamed`" in run.diagnosis.unjudged[0]


def test_a_hot_gpu_is_measured_against_its_peer(lab):
    run = lab.run(script("for _ in range(60):\n    step(0.02)"), ranks=2, env={"SIM_GPU_HOT": "1"})
    assert run.only("throttled", says=["GPU 1", "1,980 MHz on GPU 0"]).share == pytest.approx(0.5, abs=0.1)


def test_each_gpu_is_read_by_one_rank(lab):
    run = lab.run(script("for _ in range(20):\n    step(0.05)"), ranks=2)
    readings = [log.tables["readings"] for log in read_run(run.path)]
    for index in range(2):
        first, second = sorted((table["time"][table["nvml_index"] == index] for table in readings), key=len)
        assert len(second) > 2
        assert not len(first) or first.min() > second.max()  # it may take over once the other has ended


def test_every_method_of_a_group_that_communicates_is_watched():
    methods = {name: getattr(dist.ProcessGroup, name).__doc__ or "" for name in dir(dist.ProcessGroup)}
    return_work = {name for name, doc in methods.items() if re.search(r"-> \S*Work\b", doc)}
    move_no_data = {"_end_coalescing", "reconfigure"}
    assert len(return_work) > 20
    assert return_work - move_no_data <= {*internals.COLLECTIVES, *internals.POINT_TO_POINT}
