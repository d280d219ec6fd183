"""The planted-fault scripts do on virtual GPUs what they were recorded doing on real CUDA."""

import json
import re
import runpy
import socket
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from virtual_process import SAME_DEVICE, rank_environments, run_together

CASES = Path(__file__).parent.parent / "cases"

ON_CUDA = defaultdict(list)
for line in (CASES / "placement-on-cuda.jsonl").read_text().splitlines():
    record = json.loads(line)
    ON_CUDA[record["case"], record["fixed"]].append(record)


def run_case(case, fixed):
    devices, error = [], None

    def note_leaf_call(module, args):
        if not list(module.children()):
            devices.append(str(args[0].device))

    torch.nn.modules.module.register_module_forward_pre_hook(note_leaf_call)
    sys.argv = [case, "--fixed"] if fixed else [case]
    try:
        with mock.patch.object(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.1))):
            runpy.run_path(str(CASES / f"{case}.py"), run_name="__main__")
    except RuntimeError as crash:
        error = str(crash).strip().splitlines()[-1]
    peaks = [torch.cuda.max_memory_allocated(index) / 1024 for index in range(torch.cuda.device_count())]
    return Counter(devices), peaks, error


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.mark.parametrize(("case", "fixed"), ON_CUDA)
def test_same_calls_crashes_and_used_devices_as_on_cuda(case, fixed):
    records = ON_CUDA[case, fixed]
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environments = [{**rank, **address} for rank in rank_environments(len(records))] if records[0]["rank"] else [{}]
    results = run_together(run_case, len(records[0]["peak_kib"]), environments, case=case, fixed=fixed)

    for real, (calls, peaks, error) in zip(records, results, strict=True):
        assert calls == real["leaf_calls"]
        for peak, real_peak in zip(peaks, real["peak_kib"], strict=True):
            assert peak < real_peak + 1  # a lower bound; the record is rounded down to KiB
            assert peak > 0 or real_peak == 0
        if real["error"]:
            assert SAME_DEVICE in error
            assert set(re.findall(r"cuda:\d", error)) == set(re.findall(r"cuda:\d", real["error"]))
        else:
            assert error is None
