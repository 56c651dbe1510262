"""An extractor for Dict observations sizes a layer when it first sees the data."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.trend = nn.Conv1d(1, 4, 3)

    def forward(self, obs):
        joined = torch.cat([self.trend(obs["history"]).flatten(1), obs["buffer"]], 1)
        self.project = nn.Linear(joined.shape[1], 32)
        return self.project(joined)


extractor = Extractor().to(device)
extractor(
    {"history": torch.ones(2, 1, 8, device=device), "buffer": torch.ones(2, 1, device=device)}
)
