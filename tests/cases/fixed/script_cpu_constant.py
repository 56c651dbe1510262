"""A script takes the device of its constant from its input."""
import torch
@torch.jit.script
def f(a): return a + torch.ones(4, device=a.device)
print(f.graph, f(torch.ones(2, 4, device="cuda")))
