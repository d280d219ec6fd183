"""Runs test code in processes of its own, because virtual GPUs cannot be uninstalled."""

import functools
import importlib
import multiprocessing
import os
import sys
import traceback

import pytest
import torch

from gpuwatch import virtual

TIMEOUT_S = 120
SAME_DEVICE = "Expected all tensors to be on the same device, but "

# Importing these takes seconds, and forking a server that has them takes milliseconds.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


def _child(connection, module, name, gpus, environment, kwargs):
    try:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(environment)
        torch.set_num_threads(1)
        virtual.install(gpus)
        function = getattr(importlib.import_module(module), name)
        connection.send((True, getattr(function, "__wrapped__", function)(**kwargs)))
    except BaseException:
        connection.send((False, traceback.format_exc()))
    sys.stdout.flush()


def run_together(function, gpus, environments, **kwargs):
    """Calls a top-level function in one new process for each environment, and returns the results."""
    children = []
    try:
        for environment in environments:
            receiver, sender = _processes.Pipe(duplex=False)
            arguments = (sender, function.__module__, function.__name__, gpus, environment, kwargs)
            process = _processes.Process(target=_child, args=arguments)
            process.start()
            sender.close()
            children.append((process, receiver))
        results = []
        for _, receiver in children:
            assert receiver.poll(TIMEOUT_S), f"{function.__name__} hangs"
            succeeded, result = receiver.recv()
            if not succeeded:
                pytest.fail(result, pytrace=False)
            results.append(result)
        return results
    finally:
        for process, _ in children:
            process.kill()
            process.join()


def run_alone(function, gpus=4, **kwargs):
    return run_together(function, gpus, [{}], **kwargs)[0]


def rank_environments(count):
    shared = {"WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def on_four_gpus(test):
    @functools.wraps(test)
    def run(**kwargs):
        run_alone(test, **kwargs)

    return run


def on_two_ranks(test):
    """Each rank has selected its GPU and joined an NCCL group before the test starts."""

    def run(tmp_path):
        store = str(tmp_path / "store")
        run_together(_as_rank, 2, rank_environments(2), module=test.__module__, name=test.__name__, store=store)

    run.body = test
    return run


def _as_rank(module, name, store):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    getattr(importlib.import_module(module), name).body(rank)
    torch.distributed.barrier(device_ids=[rank])


def contexts():
    return [index for index in range(4) if torch._C._cuda_hasPrimaryContext(index)]


def randn(*shape, device="cuda"):
    return torch.randn(*shape, device=device)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
