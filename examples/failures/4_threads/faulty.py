"""The default device is set once, but the trainer runs in a thread of its own."""

import threading

import torch
from torch import nn

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
critic = nn.Linear(5, 1)


def update():
    team = torch.ones(3, 5)
    critic(team).mean().backward()


trainer = threading.Thread(target=update)
trainer.start()
trainer.join()
