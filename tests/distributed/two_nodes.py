"""Trains on a cluster of two nodes while a runner is killed, and then its node."""

import os
import signal
import tempfile
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import samedevice as sd

ENV = """
import os
import gymnasium as gym
import ray

class Located(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        node = ray.get_runtime_context().get_node_id()
        self.place = {f"{node}/{os.getpid()}": 1}

    def step(self, action):
        return *self.env.step(action)[:4], self.place
"""


def runners_on(node, metrics):
    prefix = f"info/{node.node_id}/"
    return [int(name.removeprefix(prefix)) for name in metrics if name.startswith(prefix)]


def main(folder):
    file = Path(folder, "located.py")
    file.write_text(ENV)
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        other = cluster.add_node(num_cpus=3)
        options = {"runners": 3, "ray_address": cluster.address, "n_epochs": 1, "device": "cuda"}
        options["max_restarts"] = 4
        with sd.PPO(f"{file}:Located", seed=0, progress=False, **options) as trainer:
            file.unlink()  # as on a machine that never had it
            os.kill(runners_on(other, trainer.step())[0], signal.SIGKILL)
            assert runners_on(other, trainer.step())
            cluster.remove_node(other, allow_graceful=False)
            before = trainer.steps
            while runners_on(other, trainer.step()):  # its runners take a moment to die with it
                assert trainer.steps < before + 1_000_000
        assert not ray.is_initialized()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
