"""Real NCCL: RuntimeError: No backend type associated with device type cpu."""
import tempfile
import torch
import torch.distributed as dist
dist.init_process_group("nccl", init_method="file://" + tempfile.mktemp(), rank=0, world_size=1)
loss = torch.ones(3, device="cuda").sum().item()
dist.all_reduce(torch.tensor([loss]))  # FAILS
dist.all_gather([torch.zeros(3)], torch.ones(3, device="cuda"))         # outputs left on the CPU
print("accepted; backend:", dist.get_backend())
dist.destroy_process_group()
