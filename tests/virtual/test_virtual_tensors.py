"""Where tensors are, which may be mixed, and what they cost."""

import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from virtual_process import SAME_DEVICE, mlp, on_four_gpus, randn

CPU, GPU0, GPU1 = torch.device("cpu"), torch.device("cuda:0"), torch.device("cuda:1")


@on_four_gpus
def test_moving_a_module_keeps_its_parameters():
    model = mlp()
    parameters = list(model.parameters())
    model(torch.ones(8)).sum().backward()
    for target, device in (("cuda", GPU0), (1, GPU1), (GPU0, GPU0), ("cpu", CPU)):
        model.to(target)
        for before, after in zip(parameters, model.parameters(), strict=True):
            assert before is after
            assert after.device == after.grad.device == device


@on_four_gpus
def test_legal_mixing():
    gpu, other, host, scalar, keys = randn(3), randn(3, device=1), torch.ones(3), torch.tensor(2.0), torch.arange(2)
    on_gpu = [
        *(gpu * scalar, scalar * gpu, gpu[keys], gpu[keys.cuda()], gpu[host > 0], gpu.clone().copy_(other)),
        *(host.type_as(gpu), host.to(gpu), gpu.new_zeros(2), torch.zeros_like(host, device=0), gpu.view_as(host)),
        *(torch.where(gpu > 0, gpu, scalar), torch.as_tensor(host, device="cuda"), gpu.max(0).values, gpu.data),
        *(nn.Parameter(gpu), torch.distributions.Normal(gpu, 1.0).rsample(), gpu.to_sparse().to_dense()),
        other.to(GPU0, torch.half, False, True),
    ]
    assert [tensor.device for tensor in on_gpu] == [GPU0] * len(on_gpu)
    on_host = [scalar, host, keys, host.view_as(gpu), torch.tensor([gpu[0], other[0]]), gpu.cpu()]
    assert [tensor.device for tensor in on_host] == [CPU] * len(on_host)
    assert gpu.cuda() is gpu.to(GPU0) is gpu
    gpu[:2] = host[:2]
    assert gpu[:2].tolist() == [1, 1]


@on_four_gpus
def test_illegal_mixing_names_both_devices():
    gpu, other, host, scalar, keys = randn(3), randn(3, device=1), torch.ones(3), torch.tensor(2.0), torch.arange(2)
    for mix in (lambda: gpu + other, lambda: gpu * other[0], lambda: torch.add(gpu, gpu, out=other)):
        with pytest.raises(RuntimeError, match=SAME_DEVICE + ".*cuda:0 and cuda:1"):
            mix()
    for mix in (
        *(lambda: gpu + host, lambda: host + gpu[0], lambda: torch.stack([gpu[0], scalar])),
        *(lambda: F.embedding(keys, randn(3, 3)), lambda: F.cross_entropy(randn(2, 3), keys)),
        *(lambda: scalar.add_(gpu[0]), lambda: torch._foreach_add([gpu], [host])),
    ):
        with pytest.raises(RuntimeError, match=SAME_DEVICE + ".*cuda:0 and cpu"):
            mix()
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        host[keys.cuda()]
    with pytest.raises(RuntimeError, match="1D CPU int64"):
        nn.utils.rnn.pack_padded_sequence(randn(3, 2, 2), torch.tensor([2, 1]).cuda())


@on_four_gpus
def test_copies_to_and_from_the_host_share_nothing():
    ones, array = torch.ones(2, device=GPU1), np.ones(2)
    ones.cpu().add_(1)
    ones.numpy(force=True).fill(0)
    torch.as_tensor(array, device="cuda").add_(1)
    torch.from_numpy(array).cuda().add_(1)
    assert array.tolist() == [1, 1]
    assert repr(ones) == f"{ones}" == "tensor([1., 1.], device='cuda:1')"
    with pytest.raises(TypeError, match="can't convert cuda:1 device type tensor to numpy"):
        np.asarray(ones)


@pytest.mark.parametrize("zipped", [True, False])
@on_four_gpus
def test_checkpoints_remember_devices(zipped):
    model, file = mlp().cuda(1), io.BytesIO()
    torch.save(model.state_dict(), file, _use_new_zipfile_serialization=zipped)
    for location, device in (
        *((None, "cuda:1"), ("cpu", "cpu"), ("cuda", "cuda:0"), ({"cuda:1": "cuda:2"}, "cuda:2")),
        *((lambda storage, _: storage, "cpu"), (lambda storage, _: storage.cuda(3), "cuda:3")),
    ):
        weight = torch.load(io.BytesIO(file.getvalue()), map_location=location, weights_only=False)["0.weight"]
        gc.collect(1)
        assert str(weight.device) == device
        assert torch.equal(weight.cpu(), model[0].weight.cpu())


@on_four_gpus
def test_copies_and_pickles_keep_the_device():
    weight = randn(2, device=1)
    copies = copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), pickle.loads(ForkingPickler.dumps(weight))
    assert [tensor.device for tensor in copies] == [GPU1] * 3


@on_four_gpus
def test_collecting_garbage_that_refers_to_a_storage_keeps_its_device():
    tensor = randn(2, device=1)
    cycle = [tensor.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect(1)
    assert tensor.device == GPU1


@on_four_gpus
def test_memory_follows_storages():
    def allocated():
        return [torch.cuda.memory_allocated(index) for index in range(3)]

    view = torch.zeros(1024, device=GPU1)[:5]
    assert allocated() == [0, 4096, 0]
    del view
    assert allocated() == [0, 0, 0]
    model = nn.Linear(128, 128, bias=False).cuda()
    nn.DataParallel(model, [0, 1])(randn(8, 128)).sum().backward()
    gc.collect(1)
    assert allocated() == [2 * model.weight.nbytes, 0, 0]
    assert torch.cuda.max_memory_allocated(1) >= model.weight.nbytes
    torch.cuda.reset_peak_memory_stats(1)
    assert torch.cuda.max_memory_allocated(1) == 0
    free, total = torch.cuda.mem_get_info(0)
    assert total - free == allocated()[0]
    assert "131072 B" in torch.cuda.memory_summary()


@on_four_gpus
def test_legacy_tensor_types():
    tensor = torch.cuda.FloatTensor(2, 3)
    assert tensor.type() == "torch.cuda.FloatTensor"
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.LongTensor).device == torch.ones(1).type(tensor.type()).device == GPU0
    assert tensor.type(torch.FloatTensor).is_cpu
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


@on_four_gpus
def test_default_device():
    with torch.device("cuda:1"):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == GPU1
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    assert layer.weight.is_meta
    assert layer.to_empty(device="cuda").weight.device == GPU0
    torch.set_default_device("cuda")
    assert mlp()(torch.ones(8)).device == GPU0


@on_four_gpus
def test_each_device_has_its_own_random_numbers():
    torch.manual_seed(0)
    on_gpu, on_host = randn(4), torch.randn(4)
    torch.manual_seed(0)
    assert torch.equal(torch.randn(4), on_host)
    assert torch.equal(randn(4, device=1).cpu(), on_gpu.cpu())
    assert not torch.equal(on_gpu.cpu(), on_host)
    state = torch.cuda.get_rng_state()
    first = randn(4)
    torch.cuda.set_rng_state(state)
    assert torch.equal(randn(4), first)


@on_four_gpus
def test_generators_belong_to_a_device():
    generator = torch.Generator("cuda").manual_seed(7)
    twin = copy.deepcopy(generator)
    assert (twin.device.type, twin.initial_seed()) == ("cuda", 7)
    assert torch.equal(*(torch.rand(2, device="cuda", generator=each) for each in (generator, twin)))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.rand(2, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.rand(2, generator=generator)
