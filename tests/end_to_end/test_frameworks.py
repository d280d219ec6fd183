"""Real frameworks with tiny models: a healthy script draws no alarm, and a planted fault is found in their terms."""

import pytest

from support.frameworks import BERT, LIGHTNING, ROWS, TRAINER
from support.lab import free_port
from support.machine import NO_DRIVER


@pytest.mark.parametrize(("ranks", "fault"), [(0, "wrapper-bypassed"), (2, "gradients-not-synced")])
def test_trainer_with_its_own_data_parallel_and_under_torchrun(lab, ranks, fault):
    run = lab.run(TRAINER, ranks=ranks)
    assert run.is_healthy()
    assert [gpu.state for gpu in run.diagnosis.devices] == ["working"] * 2
    lab.run(TRAINER, "--unwrap", ranks=ranks).only(fault, "model.module")


ACCELERATE = (
    ROWS
    + BERT
    + """
from accelerate import Accelerator
accelerator = Accelerator()
loader = DataLoader(Rows(), 4)
model, optimizer = accelerator.prepare(model, sgd(model))
if "--forget" not in sys.argv:
    loader = accelerator.prepare(loader)
for batch in loader:
    accelerator.backward(model(**{name: value.to(accelerator.device) for name, value in batch.items()}).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.end_training()
"""
)


def test_accelerate(lab):
    assert lab.run(ACCELERATE, ranks=2).is_healthy()
    lab.run(ACCELERATE, "--forget", ranks=2).only("ranks-same-data", "DataLoader(Rows", ["accelerator.prepare"])
    lab.run(ACCELERATE).only("single-rank", "Accelerator()", ["accelerate launch"])


def test_accelerate_launch(lab):
    launch = [
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    ]
    source = lab.write(ACCELERATE.replace(BERT, TINY))
    done = lab.gpuwatch("run", "--virtual-gpus", 2, "--out", "out", "--", "accelerate", *launch, source)
    report = lab.findings()
    assert (done.returncode, report["findings"]) == (0, [])
    assert [gpu["ranks"] for gpu in report["devices"]] == [[0], [1]]


TINY = """
import types
class Tiny(nn.Embedding):
    def forward(self, input_ids, labels):
        return types.SimpleNamespace(loss=super().forward(input_ids).mean())
model = Tiny(32, 8)
"""


def test_a_device_map(lab):
    source = """
from accelerate import dispatch_model
places = {"bert.embeddings": 0, "bert.encoder": 1, "bert.pooler": 1, "dropout": 1, "classifier": 1}
model = dispatch_model(model, device_map=dict.fromkeys(places, 0) if FIXED else places).eval()
with torch.no_grad():
    for _ in range(5):
        model(torch.randint(32, (4, 8)).cuda())
"""
    lab.run(BERT + source).only(
        "devices-take-turns", "model(torch", ["`bert.embeddings` on GPU 0", "device_map", "share of the inputs"]
    )
    assert lab.run(BERT + source, "--fixed", gpus=1).is_healthy()


def test_generate_cannot_be_moved_into_forward(lab):
    source = """
    from transformers import GPT2Config, GPT2LMHeadModel
    model = nn.DataParallel(GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))).cuda()
    model.module.generate(torch.randint(32, (2, 4)).cuda(), max_new_tokens=5)
    """
    lab.run(source).only("wrapper-bypassed", ".generate(", ["`generate()` is a library's", "one process for each GPU"])


def test_lightning_on_one_of_two_gpus_and_then_relaunching_itself(lab):
    finding = lab.run(LIGHTNING).only("not-parallelized", "lightning.Trainer(", ["devices=2"])
    done = lab.gpuwatch("run", "--virtual-gpus", 2, "--out", "out", lab.apply(finding.diff))
    report = lab.findings()
    assert (done.returncode, report["findings"]) == (0, [])
    assert [gpu["ranks"] for gpu in report["devices"]] == [[0], [1]]


def test_fsdp2(lab):
    source = """
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    net, rows = nn.Sequential(mlp(), mlp()).cuda(), torch.rand(96, 8)
    for part in (*net, net):
        fully_shard(part)
    optimizer = sgd(net)
    for batch in DataLoader(rows, 8, sampler=torch.utils.data.DistributedSampler(rows) if FIXED else None):
        learn(optimizer, net(batch.cuda()))
    dist.destroy_process_group()
    """
    lab.broken_and_fixed(source, "ranks-same-data", "DataLoader(", ranks=2)


def test_torch_compile_in_a_dry_run(lab):
    source = """
    net = torch.compile(nn.DataParallel(mlp()).cuda() if FIXED else mlp().cuda()); optimizer = sgd(net)
    for _ in range(10):
        learn(optimizer, net(torch.rand(8, 8).cuda()))
    """
    lab.broken_and_fixed(source, "not-parallelized", "net(torch")


def test_compiling_before_data_parallel(lab):
    source = """
    net = mlp().cuda()
    net = torch.compile(nn.DataParallel(net)) if FIXED else nn.DataParallel(torch.compile(net))
    net(torch.rand(8, 8).cuda())
    """
    assert lab.broken_and_fixed(source, "replica-uses-original", "torch.compile(", ["compile after"]).explains_crash


def test_torch_compile_for_real_on_cpu_ranks(lab):
    source = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    net = nn.parallel.DistributedDataParallel(mlp()); optimizer = sgd(net)
    compiled = torch.compile(net if FIXED else net.module, backend="aot_eager")
    for _ in range(10):
        learn(optimizer, compiled(torch.rand(8, 8)))
    time.sleep(0.1)  # gloo can deadlock if it is freed right after a collective
    dist.destroy_process_group()
    """
    lab.broken_and_fixed(source, "gradients-not-synced", "compiled(", ["DDP"], gpus=0, ranks=2, machine=NO_DRIVER)
