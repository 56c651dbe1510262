"""Tasks and a threaded actor on quarter GPUs. With `faulty`, the actor mixes devices."""

import sys

import ray
import torch

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
assert ray.cluster_resources()["GPU"] == 2


@ray.remote(num_gpus=0.25)
def visible_gpus():
    return torch.cuda.device_count(), str(torch.ones(1).cuda().device)


@ray.remote(num_gpus=0.25, max_concurrency=2)
class Learner:
    def update(self, faulty):
        weights = torch.ones(3, device="cuda")
        batch = torch.ones(3, device="cpu" if faulty else "cuda")  # ORIGIN
        return (weights * batch).sum().item()  # FAILS


assert ray.get(visible_gpus.remote()) == (1, "cuda:0")
assert ray.get(Learner.remote().update.remote("faulty" in sys.argv)) == 3
