"""A masked policy with its own CNN samples on the CPU and learns on the GPU."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Packer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 5, 5), nn.ReLU(), nn.Flatten(), nn.Linear(512, 9))

    def forward(self, batch):
        batch = {name: value.to(device) for name, value in batch.items()}
        return self.body(batch["board"]).masked_fill(~batch["legal"], -1e9).log_softmax(1)


policy = Packer().to(device)
batch = {
    "board": torch.rand(16, 3, 40, 40),
    "legal": torch.ones(16, 9, dtype=torch.bool),
    "action": torch.randint(9, (16, 1)),
}
loss = -policy(batch).gather(1, batch["action"]).mean()
loss.backward()
