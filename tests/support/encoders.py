from torch import nn


class Normed(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 6), nn.BatchNorm1d(6), nn.Dropout(0.2))
