"""A trial takes over a better trial's checkpoint, and moves all of it to the GPU."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"


def moved(value):
    """Meant for sequences of numbers in the optimizer's state. The betas are one too."""
    return [torch.tensor(x, device=device) for x in value] if isinstance(value, tuple) else value


policy = nn.Linear(4, 2).to(device)
donor, heir = (torch.optim.Adam(policy.parameters()) for _ in range(2))
saved = donor.state_dict()
saved["param_groups"] = [{k: moved(v) for k, v in group.items()} for group in saved["param_groups"]]
heir.load_state_dict(saved)
policy(torch.ones(4, device=device)).sum().backward()
heir.step()
