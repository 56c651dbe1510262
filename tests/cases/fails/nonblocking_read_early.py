"""Reads a non_blocking copy to the host before the GPU has made it."""
import torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

def other_work():  # stands in for a long kernel
    if device == "cuda":
        torch.cuda._sleep(100_000_000)

for step in range(1, 5):
    values = torch.full((256,), float(step), device=device)
    other_work()
    logged = values.to("cpu", non_blocking=True)  # ORIGIN
    assert logged.mean().item() == step  # FAILS
