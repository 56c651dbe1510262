"""A worker sends NumPy observations and memories to a learner on the GPU."""

import numpy as np
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def from_a_worker():
    return {"obs": np.ones((32, 4), np.float32), "memory": np.zeros((32, 16), np.float32)}


cell = nn.GRUCell(4, 16).to(device)
batch = {name: torch.from_numpy(array) for name, array in from_a_worker().items()}
cell(batch["obs"], batch["memory"]).sum().backward()
