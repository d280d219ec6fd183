"""NCCL's part, played by gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from virtual_process import contexts, mlp, on_two_ranks, randn


@on_two_ranks
def test_groups_report_and_enforce_the_backend_asked_for(rank):
    gloo = dist.new_group(backend="gloo")
    assert [dist.get_backend(group) for group in (None, dist.new_group([0, 1]), gloo)] == ["nccl", "nccl", "gloo"]
    on_host = torch.ones(1)
    dist.all_reduce(on_host, group=gloo)
    assert on_host == 2
    for use in (lambda: dist.all_reduce(on_host), lambda: DistributedDataParallel(mlp())):
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            use()


@on_two_ranks
def test_collectives_stay_on_the_ranks_gpu(rank):
    objects, stacked = [None, None], torch.empty(2, 3, device="cuda")
    dist.all_gather_object(objects, {"rank": rank})
    dist.all_gather_into_tensor(stacked, torch.full((3,), float(rank), device="cuda"))
    dist.barrier()
    assert objects == [{"rank": 0}, {"rank": 1}]
    assert stacked.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert contexts() == [rank]


@on_two_ranks
def test_integers_are_averaged_as_nccl_does(rank):
    values = [torch.tensor([3 + rank], dtype=dtype, device="cuda") for dtype in (torch.long, torch.float)]
    dist.all_reduce(values[0], dist.ReduceOp.AVG)
    dist.all_reduce(values[1], dist.ReduceOp.AVG, async_op=True).wait()
    assert [value.item() for value in values] == [3, 3.5]


@on_two_ranks
def test_sync_batch_norm_equals_batch_norm_over_the_whole_batch(rank):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3))
    synced = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda())
    rows, own = torch.randn(8, 2, 5), slice(0, 3) if rank == 0 else slice(3, 8)
    expected, output = whole(rows), synced(rows[own].cuda())
    (expected.sin().sum() / 2).backward()
    output.sin().sum().backward()

    def state(model):
        return [tensor.cpu() for tensor in (*model.buffers(), *(each.grad for each in model.parameters()))]

    torch.testing.assert_close(output.cpu(), expected[own])
    torch.testing.assert_close(state(synced), state(whole))


@on_two_ranks
def test_communication_hooks_get_buckets_on_the_gpu(rank):
    model, seen = DistributedDataParallel(mlp().cuda()), []

    def add_up(state, bucket):
        seen.append(bucket.buffer().device.index)
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, add_up)
    model(randn(4, 8)).sum().backward()
    assert seen == [rank]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its operations then take the device by position")
@on_two_ranks
def test_fully_shard_trains_like_the_whole_model(rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole, rows = mlp(), torch.randn(2, 4, 8)
    sharded = fully_shard(copy.deepcopy(whole))
    whole(rows).square().mean().backward()
    sharded(rows[rank].cuda()).square().mean().backward()
    gradient = sharded[0].weight.grad
    assert (gradient.to_local().device.index, len(gradient.to_local())) == (rank, 8)
    torch.testing.assert_close(gradient.full_tensor().cpu(), whole[0].weight.grad)
    sharded[0].reset_parameters()
