"""accelerate keeps the weights on the CPU, and wraps them anew for each call."""

import accelerate
import torch
from torch import nn

model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
accelerate.cpu_offload(model, execution_device=torch.device("cuda"))
with torch.no_grad():
    for _ in range(3):
        assert model(torch.ones(2, 8, device="cuda")).is_cuda
