"""Reads a batch that a side stream prepares, without waiting for that stream."""
import torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

def other_work():  # stands in for a long kernel
    if device == "cuda":
        torch.cuda._sleep(100_000_000)

backend = torch.get_device_module(device)
batch = torch.zeros(256, device=device)
side = backend.Stream()
for step in range(1, 5):
    backend.synchronize()
    with backend.stream(side):
        other_work()
        batch.fill_(step)  # ORIGIN
    assert batch.mean().item() == step  # FAILS
