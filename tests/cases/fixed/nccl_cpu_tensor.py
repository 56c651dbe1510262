"""Sums a loss over NCCL from a tensor on the GPU."""
import tempfile
import torch
import torch.distributed as dist
dist.init_process_group("nccl", init_method="file://" + tempfile.mktemp(), rank=0, world_size=1)
loss = torch.ones(3, device="cuda").sum().item()
dist.all_reduce(torch.tensor([loss], device="cuda"))
dist.all_gather([torch.zeros(3, device="cuda")], torch.ones(3, device="cuda"))
assert dist.get_backend() == "nccl"
dist.destroy_process_group()
