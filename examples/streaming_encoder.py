"""A custom encoder for envs/streaming.py: a convolution over each history, and a dense layer.

samedevice train dqn examples/envs/streaming.py:StreamingEnv --steps 30k \\
    --encoder examples/streaming_encoder.py:StreamingEncoder
"""

import torch
from gymnasium import spaces
from torch import nn

HISTORIES = ("throughput_bps", "download_ms")


class StreamingEncoder(nn.Module):
    def __init__(self, observation_space: spaces.Dict) -> None:
        super().__init__()
        self.others = [key for key in observation_space if key not in HISTORIES]
        width = sum(spaces.flatdim(observation_space[key]) for key in self.others)
        self.trend = nn.Conv1d(len(HISTORIES), 16, kernel_size=3)
        self.rest = nn.Linear(width, 64)

    def forward(self, obs: dict[str, torch.Tensor]) -> torch.Tensor:
        trend = self.trend(torch.stack([obs[key] for key in HISTORIES], dim=1)).flatten(1)
        rest = self.rest(torch.cat([obs[key] for key in self.others], dim=1))
        return torch.cat([trend, rest], dim=1).relu()
