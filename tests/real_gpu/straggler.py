"""Rank 0 logs for long while rank 1 waits for it in real NCCL. The two ranks may share one GPU."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

RANK, GPUS = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
if GPUS < 2:  # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts
    os.environ |= {"NCCL_HOSTID": f"rank{RANK}", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= dict.fromkeys(["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"], "1")

torch.cuda.set_device(RANK % GPUS)
dist.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
rows = torch.rand(65536, 512, device="cuda")
for _ in range(30):
    optimizer.zero_grad()
    loss = model(rows).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    if RANK == 0:
        time.sleep(0.15)
dist.destroy_process_group()
