"""Tensor parallelism on one rank, with weights that are placeholders without values."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

with tempfile.TemporaryDirectory() as folder:
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", Path(folder, "store").as_uri(), rank=0, world_size=1)
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).cuda()
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cuda", (1,)), plan)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        model(torch.ones(4, 1024, device="cuda")).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
