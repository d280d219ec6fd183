"""What ranks do to each other, in other shapes than the cases', each beside a healthy look-alike."""

import textwrap

import pytest

from support.machine import NO_DRIVER

JOIN = """
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler, TensorDataset
RANK = int(os.environ["RANK"])
dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
"""
ON_OWN_GPU = JOIN + "torch.cuda.set_device(RANK)\nnet = DDP(mlp().cuda()); optimizer = sgd(net)\n"
ON_CPU = JOIN + "net = DDP(mlp()); optimizer = sgd(net)\n"
# Either rank may read a GPU, and the stand-in knows only the kernels of its own process.
NO_GPU = {"gpus": 0, "ranks": 2, "machine": NO_DRIVER}


def script(start, rest):
    # Gloo can deadlock, with or without gpuwatch, if it is freed right after a collective.
    return start + textwrap.dedent(rest) + "\ntime.sleep(0.1)\ndist.destroy_process_group()\n"


def test_a_fixed_device_in_every_rank(lab):
    source = """
    device = torch.device("cuda", RANK) if FIXED else torch.device("cuda:0")
    net = DDP(mlp().to(device)); optimizer = sgd(net)
    for _ in range(5):
        learn(optimizer, net(torch.rand(8, 8, device=device)))
    """
    finding = lab.broken_and_fixed(
        script(JOIN, source), "ranks-share-gpu", ".to(device)", ["Ranks 0-2"], gpus=3, ranks=3
    )
    assert finding.devices == ["cuda:1", "cuda:2"]


def test_each_rank_may_see_its_own_gpu_as_cuda_0(lab):
    source = """
    net = DDP(mlp().cuda()); optimizer = sgd(net)
    for _ in range(5):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    run = lab.run(script('os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["RANK"]' + JOIN, source), ranks=2)
    assert run.is_healthy()
    assert [(gpu.label, gpu.ranks) for gpu in run.diagnosis.devices] == [("cuda:0", [0]), ("cuda:1", [1])]


def test_a_checkpoint_that_returns_to_gpu_0(lab):
    source = """
    if RANK == 0:
        torch.save(net.module.state_dict(), "weights.pt")
    dist.barrier()
    net.module.load_state_dict(torch.load("weights.pt", map_location="cpu" if FIXED else None))
    for _ in range(5):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    lab.broken_and_fixed(script(ON_OWN_GPU, source), "stray-context", "torch.load(", ["map_location"], ranks=2)


def test_a_rank_that_computes_on_two_gpus_has_no_stray_context(lab):
    source = """
    torch.cuda.set_device(2 * RANK)
    net, teacher = DDP(mlp().cuda()), mlp().cuda(2 * RANK + 1); optimizer = sgd(net)
    for _ in range(5):
        target = teacher(torch.rand(8, 8).cuda(2 * RANK + 1)).detach()
        learn(optimizer, net(torch.rand(8, 8).cuda()) - target.cuda())
    """
    assert lab.run(script(JOIN, source), gpus=4, ranks=2).is_healthy()


def test_a_world_of_one(lab):
    source = script(ON_OWN_GPU, "for _ in range(5):\n    learn(optimizer, net(torch.rand(8, 8).cuda()))")
    lab.run(source, gpus=4, ranks=1).only("single-rank", "init_process_group", ["--nproc-per-node 4"])
    assert lab.run(source, gpus=1, ranks=1).is_healthy()


DATA = """
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 64
    def __getitem__(self, index):
        return {{"x": torch.rand(8) + time.time() % 1, "label": index}}
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter({{"x": row}} for row in rows)
torch.manual_seed(0)
rows = torch.rand(64, 8)
as_dicts = lambda rows: [{{"x": row}} for row in rows]
loader = {}
for batch in loader:
    learn(optimizer, net(batch["x"].cuda()))
for batch in DataLoader(as_dicts(rows), 8):
    with torch.no_grad():
        net(batch["x"].cuda())
"""


@pytest.mark.parametrize(
    "loader",
    ["DataLoader(as_dicts(rows), 8, shuffle=True)", "DataLoader(Noisy(), 8, num_workers=1)", "DataLoader(Stream(), 8)"],
    ids=["same-seed", "augmented", "iterable"],
)
def test_the_same_samples(lab, loader):
    lab.run(script(ON_OWN_GPU, DATA.format(loader)), ranks=2).only(
        "ranks-same-data", "loader =", ["DistributedSampler"]
    )


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(as_dicts(rows), 8, shuffle=True, generator=torch.Generator().manual_seed(RANK))",
        "DataLoader(as_dicts(rows[RANK::2]), 8)",
    ],
    ids=["own-shuffle", "own-shard"],
)
def test_different_samples_with_a_shared_evaluation(lab, loader):
    assert lab.run(script(ON_OWN_GPU, DATA.format(loader)), ranks=2).is_healthy()


def test_tensor_parallel_ranks_share_data_and_keep_their_gradients(lab):
    source = """
    torch.cuda.set_device(RANK)
    net = mlp(64).cuda(); optimizer = sgd(net)
    torch.manual_seed(0)
    for rows in DataLoader(torch.rand(64, 64), 8):
        part = net(rows.cuda())
        whole = part.detach().clone()
        dist.all_reduce(whole)
        learn(optimizer, part + whole)
    """
    assert lab.run(script(JOIN, source), ranks=2).is_healthy()


def test_no_ddp_at_all_unless_reduced_by_hand(lab):
    source = """
    net = mlp(); optimizer = sgd(net)
    for _ in range(8):
        loss = net(torch.rand(8, 8)).mean()
        loss.backward()
        dist.all_reduce(loss.detach())
        for parameter in net.parameters() if FIXED else ():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    """
    lab.broken_and_fixed(
        script(JOIN, source), "gradients-not-synced", "optimizer.step()", ["nothing averages"], **NO_GPU
    )


def test_no_sync_on_every_micro_batch(lab):
    source = """
    import contextlib
    for _ in range(6):
        for last in (False, False, True):
            with contextlib.nullcontext() if last and FIXED else net.no_sync():
                net(torch.rand(8, 8)).mean().backward()
        optimizer.step()
    """
    lab.broken_and_fixed(script(ON_CPU, source), "gradients-not-synced", says=["no_sync"], **NO_GPU)


def test_one_of_two_models_is_bypassed(lab):
    source = """
    critic = DDP(mlp()); second = sgd(critic)
    for _ in range(8):
        learn(optimizer, net(torch.rand(8, 8)))
        learn(second, (critic if FIXED else critic.module)(torch.rand(8, 8)))
    """
    lab.broken_and_fixed(script(ON_CPU, source), "gradients-not-synced", "critic.module", **NO_GPU)


def test_periodic_averaging_is_a_schedule(lab):
    source = """
    for step in range(22):
        learn(optimizer, net.module(torch.rand(8, 8)))
        for parameter in net.parameters() if step % 8 == 7 else ():
            dist.all_reduce(parameter.data)
    """
    assert lab.run(script(ON_CPU, source), **NO_GPU).is_healthy()


@pytest.mark.parametrize("optimizers", ["[sgd(net, head)]", "[sgd(net), sgd(head)]"], ids=["shared", "its-own"])
def test_a_head_that_is_trained_outside_ddp(lab, optimizers):
    source = f"""
    head = DDP(nn.Linear(8, 2)) if FIXED else nn.Linear(8, 2)
    optimizers = {optimizers}
    for _ in range(6):
        features = net(torch.rand(8, 8))
        head(features).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    """
    lab.broken_and_fixed(script(ON_CPU, source), "gradients-not-synced", "head(features)", ["`Linear`"], **NO_GPU)


@pytest.mark.parametrize(
    "take", ["rows = rows.chunk(2)[RANK]", "if number % 2 != RANK: continue"], ids=["sliced", "skipped"]
)
def test_ranks_may_take_their_own_share_of_a_common_loader(lab, take):
    source = f"""
    torch.manual_seed(0)
    for number, rows in enumerate(DataLoader(torch.rand(192, 8), 16)):
        {take}
        learn(optimizer, net(rows.cuda()))
    """
    assert lab.run(script(ON_OWN_GPU, source), ranks=2).is_healthy()


@pytest.mark.realtime
def test_one_rank_evaluates_while_the_other_waits(lab):
    source = """
    for epoch in range(5):
        for _ in range(16):
            learn(optimizer, net(torch.rand(8, 8).cuda()))
            time.sleep(0.02)
        with torch.no_grad():
            for _ in range(16 if RANK == 0 or FIXED else 0):
                net.module(torch.rand(8, 8).cuda())
                time.sleep(0.025)
        dist.barrier()
    """
    lab.broken_and_fixed(
        script(ON_OWN_GPU, source), "straggler", says=["for rank 0", "share of the evaluation"], ranks=2
    )
