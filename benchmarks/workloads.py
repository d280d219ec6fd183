"""Each workload returns a model and a function that runs one step."""

import os

import torch
from torch import nn


def _training(model, loss, optimizer=torch.optim.SGD):
    stepper = optimizer(model.parameters(), lr=1e-4)

    def step():
        stepper.zero_grad()
        loss().backward()
        stepper.step()

    return model, step


def _layers(count):
    return nn.Sequential(*(layer for _ in range(count // 2) for layer in (nn.Linear(16, 16), nn.GELU())))


def tiny_layers():
    model, rows = _layers(120), torch.rand(8, 16)
    return _training(model, lambda: model(rows).square().mean())


def many_modules():
    model, rows = nn.Sequential(*(_layers(100) for _ in range(100))), torch.rand(8, 16)
    return _training(model, lambda: model(rows).square().mean())


def inference():
    model, rows = _layers(120).eval(), torch.rand(8, 16)
    return model, torch.inference_mode()(lambda: model(rows))


def one_layer():
    """The shortest step there is, so the most steps a second."""
    model, rows = nn.Linear(4, 4), torch.rand(2, 4)
    return _training(model, lambda: model(rows).sum())


def launch_bound(wrap=lambda model: model):
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=12, n_embd=256, n_head=4)), torch.randint(1000, (4, 64))
    model, tokens = wrap(model.to("cuda")), tokens.to("cuda")
    return _training(model, lambda: model(tokens, labels=tokens, use_cache=False).loss.mean(), torch.optim.AdamW)


def gpu_bound():
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).to("cuda")  # ResNet-50
    images, labels = torch.rand(96, 3, 224, 224, device="cuda"), torch.randint(1000, (96,), device="cuda")
    return _training(model, lambda: model(images, labels=labels).loss)


def ddp():
    """The launch-bound model on two ranks, each with a core of its own."""
    torch.cuda.set_device(int(os.environ["RANK"]))
    torch.distributed.init_process_group("nccl")
    return launch_bound(nn.parallel.DistributedDataParallel)


def data_parallel():
    """The launch-bound model on two GPUs, whose replicas share one GIL."""
    return launch_bound(nn.DataParallel)
