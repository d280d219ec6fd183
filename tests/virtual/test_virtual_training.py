"""Training on virtual GPUs: the same numbers as on the CPU, on the devices that CUDA would use."""

import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from virtual_process import mlp, on_four_gpus, randn, run_alone

GPU0, GPU1 = torch.device("cuda:0"), torch.device("cuda:1")


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, rows):
        self.lstm.flatten_parameters()
        lengths = (rows[:, 0, 0] > 0).cpu() + 2
        packed, _ = self.lstm(pack_padded_sequence(rows, lengths, batch_first=True, enforce_sorted=False))
        return self.head(pad_packed_sequence(packed, batch_first=True, total_length=8)[0].mean(1))


MODELS = {
    "cnn": lambda: nn.Sequential(nn.Conv1d(8, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(12, 3)),
    "lstm": PackedLstm,
    "transformer": lambda: nn.Sequential(
        nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), nn.Flatten(), nn.Linear(64, 3)
    ),
}


def losses(name, device, replicas=0, optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = MODELS[name]().to(device)
    optimizer = optimizer(model.parameters(), lr=0.05, **options)
    model = nn.DataParallel(model, range(replicas)) if replicas else model
    history = []
    for _ in range(3):
        loss = F.cross_entropy(model(torch.randn(8, 8, 8).to(device)), torch.randint(3, (8,)).to(device))
        optimizer.zero_grad()
        loss.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0).device == loss.device == torch.device(device)
        optimizer.step()
        history.append(loss.item())
    return history


@pytest.mark.parametrize("name", MODELS)
@on_four_gpus
def test_losses_equal_the_cpus(name):
    expected = losses(name, "cpu")
    assert losses(name, "cuda:1") == pytest.approx(expected, abs=1e-5)
    assert losses(name, "cuda:0", replicas=4) == pytest.approx(expected, abs=1e-5)


@on_four_gpus
def test_every_optimizer_implementation():
    for optimizer in (torch.optim.AdamW, torch.optim.SGD):
        expected = losses("cnn", "cpu", optimizer=optimizer)
        for options in ({}, {"foreach": False}, {"fused": True}):
            assert losses("cnn", "cuda:1", optimizer=optimizer, **options) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", MODELS)
@on_four_gpus
def test_mixed_precision(name):
    model = nn.DataParallel(MODELS[name]().cuda(), [0, 1])
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda", init_scale=128.0)
    for factor, scale in ((1.0, 128), (float("inf"), 64)):
        with torch.autocast("cuda"):
            output = model(randn(8, 8, 8))
            assert (output.dtype, output.softmax(1).dtype) == (torch.half, torch.float)
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float
        scaler.scale(output.float().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == scale


@on_four_gpus
def test_replicas_run_on_their_own_threads_and_devices():
    seen, meeting = [], threading.Barrier(4, timeout=30)

    def note(layer, args, output):
        meeting.wait()  # as some synchronized batch norms do
        seen.append((output.device.index, layer.weight.device.index, torch.cuda.current_device(), len(output)))

    model, rows = mlp().cuda(), torch.randn(7, 8, requires_grad=True)
    model[0].register_forward_hook(note)
    output = nn.DataParallel(model, output_device=1)(rows)
    output.sum().backward()
    assert sorted(seen) == [(index, index, index, size) for index, size in enumerate((2, 2, 2, 1))]
    assert (output.device, rows.grad.device.type) == (GPU1, "cpu")


def losses_with_dropout():
    torch.manual_seed(0)
    model = nn.DataParallel(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout()) for _ in range(4))).cuda())
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(10):
        loss = model(randn(16, 8)).square().mean()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


def test_dropout_in_replicas_repeats_exactly():
    assert run_alone(losses_with_dropout) == run_alone(losses_with_dropout)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, values, gradient_device):
        context.save_for_backward(values)
        context.gradient_device = gradient_device
        return values * values

    @staticmethod
    def backward(context, gradient):
        twos = torch.full((3,), 2.0, device=gradient.device)
        return (twos * gradient * context.saved_tensors[0]).to(context.gradient_device), None


@on_four_gpus
def test_gradients_are_on_their_tensors_device():
    values, seen = randn(3, device=1).requires_grad_(), []
    doubled = values * 2
    doubled.register_hook(lambda gradient: seen.append(gradient.device))
    Square.apply(doubled, GPU1).sum().backward()
    assert seen == [GPU1]
    assert torch.allclose(values.grad, 8 * values)
    assert torch.autograd.grad(values.cuda(0).sum(), values)[0].device == GPU1
    assert torch.autograd.functional.jacobian(torch.sin, values, vectorize=True).device == GPU1
    assert torch.func.vmap(torch.func.grad(lambda row: (row * values).sum()))(randn(2, 3, device=1)).device == GPU1
    with pytest.raises(RuntimeError, match="invalid gradient at index 0 - expected device cuda:1 but got cpu"):
        Square.apply(values, "cpu").sum().backward()


@on_four_gpus
def test_ways_of_saving_activations_give_the_same_gradient():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 2)).cuda(1)

    def offloaded(rows):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return model(rows)

    def gradient(forward):
        torch.manual_seed(1)
        rows = randn(4, 8, device=1).requires_grad_()
        forward(rows).sum().backward()
        return rows.grad

    assert torch.allclose(gradient(offloaded), gradient(model), atol=1e-6)
    assert torch.equal(gradient(lambda rows: checkpoint(model, rows, use_reentrant=True)), gradient(model))
    assert torch.equal(gradient(lambda rows: checkpoint(model, rows, use_reentrant=False)), gradient(model))


@on_four_gpus
def test_sparse_and_lazy_parameters():
    embedding = nn.Embedding(9, 3, sparse=True).cuda()
    nn.DataParallel(embedding, [0, 1])(torch.arange(4).cuda()).sum().backward()
    torch.optim.SparseAdam(embedding.parameters()).step()
    lazy = nn.LazyLinear(3).cuda()
    assert embedding.weight.grad.device == lazy(randn(2, 4)).device == lazy.weight.device == GPU0


@on_four_gpus
def test_compiled_code_runs_eagerly():
    model, rows = mlp().cuda(1), randn(8, device=1)
    compiled = torch.compile(model, fullgraph=True, backend=lambda *args: pytest.fail("it was compiled"))
    assert compiled._orig_mod is model
    with torch.compiler.set_stance("default"):
        scripted = (torch.jit.script(model), torch.jit.trace(model, rows)) if hasattr(torch.jit, "script") else ()
        for variant in (compiled, *scripted):
            assert torch.equal(variant(rows), model(rows))


def load_torchscript(saved):
    return str(torch.jit.load(io.BytesIO(saved), map_location="cuda:1")(randn(8, device=1)).device)


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_saved_torchscript_loads_onto_a_gpu():
    assert run_alone(load_torchscript, saved=torch.jit.trace(mlp(), torch.ones(8)).save_to_buffer()) == "cuda:1"


@on_four_gpus
def test_a_custom_operator_with_its_derivative_in_python():
    @torch.library.custom_op("test::scale", mutates_args=())
    def scale(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return rows * factors

    scale.register_autograd(
        lambda context, gradient: (gradient * context.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    rows, factors = randn(3, device="cuda:1").requires_grad_(), randn(3, device="cuda:1")
    scale(rows, factors).sum().backward()
    assert (rows.grad.device.index, rows.grad.tolist()) == (1, factors.tolist())
