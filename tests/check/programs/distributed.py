"""Two processes train with DistributedDataParallel over what they take to be NCCL."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def train(rank, store):
    gpu = int(sys.argv[1]) if sys.argv[1:] else rank
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[gpu])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.full((1, 1), 1.0 + rank, device="cuda")).sum().backward()
        optimizer.step()
    gradient = model.module.weight.grad
    assert gradient.device == torch.device("cuda", rank) and gradient.item() == 1.5
    dist.all_reduce(gradient)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "store").as_uri(),), nprocs=2)
