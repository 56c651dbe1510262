"""A Tune trial on a quarter GPU restores Adam's betas as tensors. Tune itself exits normally."""

import tempfile

import ray
import torch
from ray import tune


def trial(config):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    optimizer.param_groups[0]["betas"] = tuple(torch.tensor([0.9, 0.99], device="cuda"))  # ORIGIN
    weight.sum().backward()
    optimizer.step()  # FAILS


ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
with tempfile.TemporaryDirectory() as folder:
    trainable = tune.with_resources(trial, {"gpu": 0.25})
    tune.Tuner(trainable, run_config=tune.RunConfig(storage_path=folder, verbose=0)).fit()
