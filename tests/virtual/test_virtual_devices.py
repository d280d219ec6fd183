"""The mask, initialisation, contexts and fork."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from virtual_process import contexts, on_four_gpus, randn

from gpuwatch import virtual
from gpuwatch.device_mask import virtual_uuid, visible_gpus

MASK = "CUDA_VISIBLE_DEVICES"
UUIDS = [virtual_uuid(index) for index in range(4)]
MASKS = [
    (None, [0, 1, 2, 3]),
    ("2,0", [2, 0]),
    (" 1, 3", [1, 3]),
    ("", []),
    ("-1", []),
    ("all", []),
    ("0,2,-1,1", [0, 2]),
    ("1,7,0", [1]),
    ("1,,0", [1]),
    ("1gpu2,2ampere", [1, 2]),
    ("1,0,1", []),
    ("GPU-virtual-3,GPU-virtual-1", [3, 1]),
    ("GPU-virtual-3,GPU-other,GPU-virtual-1", [3]),
    ("GPU-virtual-2,GPU-virtual-2", []),
    ("GPU-virtual", []),
    ("MIG-virtual-0", []),
]


@pytest.mark.parametrize(("mask", "gpus"), MASKS)
def test_mask_selects_gpus(mask, gpus):
    assert visible_gpus(mask, UUIDS) == gpus


@pytest.mark.parametrize("mask", [mask for mask, _ in MASKS if mask is not None])
def test_mask_counts_as_many_gpus_as_torch_does_through_nvml(mask, monkeypatch):
    monkeypatch.setenv(MASK, mask)
    monkeypatch.setattr(torch.cuda, "_raw_device_count_nvml", lambda: 4)
    monkeypatch.setattr(torch.cuda, "_raw_device_uuid_nvml", lambda: [f"GPU-virtual-{index}" for index in range(4)])
    assert len(visible_gpus(mask, UUIDS)) == max(0, torch.cuda._device_count_nvml())


def test_uuid_may_be_whole_or_a_unique_prefix():
    assert visible_gpus("GPU-virtual-1", list(map(virtual_uuid, range(12)))) == [1]
    assert visible_gpus("GPU-virt", UUIDS[:1]) == [0]


def test_importing_the_package_does_not_import_torch():
    code = "import sys, gpuwatch.virtual; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_install_rejects_no_gpus_and_old_torch():
    with pytest.raises(ValueError, match="at least 1"):
        virtual.install(0)
    with mock.patch.object(torch, "__version__", "2.0.1"), pytest.raises(RuntimeError, match=r"this is torch 2\.0\.1"):
        virtual.install(1)


@on_four_gpus
def test_install_happens_once():
    with pytest.raises(RuntimeError, match="already installed"):
        virtual.install(2)


@on_four_gpus
def test_is_available_freezes_the_mask_and_device_count_does_not():
    assert torch.cuda.device_count() == 4
    os.environ[MASK] = "3,1"
    assert torch.cuda.device_count() == 2
    assert torch.cuda.is_available()
    assert not torch.cuda.is_initialized()
    os.environ[MASK] = "0,2"
    assert [str(torch.cuda.get_device_properties(index).uuid) for index in range(2)] == ["virtual-3", "virtual-1"]
    assert torch.cuda.is_initialized()
    assert torch.cuda.device_count() == 2
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1).cuda(2)


@on_four_gpus
def test_no_visible_device():
    os.environ[MASK] = ""
    assert not torch.cuda.is_available()
    assert torch.cuda.device_count() == 0
    for use in (lambda: torch.ones(1).cuda(), torch.cuda.current_device, lambda: torch.cuda.set_device(0)):
        with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
            use()


@on_four_gpus
def test_entry_points_can_be_wrapped_and_come_before_the_first_context():
    events = []
    for name in ("_cuda_getDeviceCount", "_cuda_init"):
        original = getattr(torch._C, name)
        setattr(torch._C, name, lambda name=name, original=original: events.append(name) or original())
    virtual.on_context_created(events.append)
    torch.cuda.is_available()
    assert events == ["_cuda_getDeviceCount"]
    randn(1, device=2), randn(1, device=2), randn(1)
    assert [event for event in events if event != "_cuda_getDeviceCount"] == ["_cuda_init", 2, 0]


@on_four_gpus
def test_queries_create_no_context_on_any_thread():
    def query(index):
        torch.cuda.current_device(), torch.cuda.empty_cache(), torch.manual_seed(0)
        name = torch.cuda.get_device_properties(index).name
        return name, torch.cuda.memory_stats_as_nested_dict(index)["reserved_bytes"]["all"]["peak"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(query, range(4))) == [("Virtual GPU", 0)] * 4
    assert contexts() == []


@pytest.mark.parametrize("name", ["set_device", "synchronize", "mem_get_info", "default_stream", "Stream"])
@on_four_gpus
def test_calls_that_create_a_context(name):
    getattr(torch.cuda, name)(2)
    assert contexts() == [2]


@on_four_gpus
def test_streams_and_guards_select_the_device():
    side = torch.cuda.Stream(1)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        assert randn(1).device.index == 1
        randn(1).record_stream(side)
    with torch.cuda.device(3):
        assert torch.ones(1).cuda().device.index == 3
    end.record()
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)
    assert start.elapsed_time(end) > 0


def collate_on_gpu(rows):
    return torch.tensor(rows).cuda()


@on_four_gpus
def test_fork_may_use_cuda_only_if_the_parent_has_not_asked_for_it():
    def child_can_use_cuda():
        if (pid := os.fork()) == 0:
            try:
                os._exit(not randn(1).is_cuda)
            finally:
                os._exit(1)
        return os.waitpid(pid, 0)[1] == 0

    torch.cuda.device_count()
    assert child_can_use_cuda()
    torch.cuda.is_available()
    assert not child_can_use_cuda()


@on_four_gpus
def test_loader_workers_pin_but_cannot_use_cuda():
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    batches = list(DataLoader(torch.arange(16.0), 4, pin_memory=True, **options))
    assert all(batch.is_pinned() and batch.is_cpu for batch in batches)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in batches) == 120
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess") as caught:
        list(DataLoader(range(4), collate_fn=collate_on_gpu, **options))
    assert sys.version_info < (3, 11) or virtual.__path__[0] not in str(caught.value)
