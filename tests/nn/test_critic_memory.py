"""`critic_memory` gives PPO's critic a recurrent layer of its own."""

from functools import partial

import pytest
import torch

import samedevice as sd
from tests.accelerate.test_graphs import assert_graphs_equal_eager
from tests.support.envs import Strict
from tests.support.training import assert_same_weights, small, weights

ENV = partial(Strict, "vector", "mixed", "info")
OWN = {"memory": "lstm", "critic_memory": True}


@pytest.mark.parametrize("critic_memory", [False, True])
def test_only_a_shared_memory_learns_from_the_value_loss(critic_memory, device):
    def actors_memory(vf_coef):
        options = {"critic_memory": critic_memory, "vf_coef": vf_coef, "max_grad_norm": None}
        trainer = small("PPO", ENV, memory="lstm", device=device, **options)
        trainer.step()
        return weights(trainer.agent)["trunk.memories.0.rnn.weight_hh_l0"]

    assert torch.equal(actors_memory(0.0), actors_memory(1.0)) == critic_memory


def test_the_critics_memory_learns_and_the_first_ratio_is_one(device):
    trainer = small("PPO", ENV, device=device, n_epochs=1, batch_size=32, **OWN)
    name = "trunk.memories.1.rnn.weight_hh_l0"
    before = weights(trainer.agent)[name].clone()
    assert [trainer.step()["approx_kl"] for _ in range(2)] == pytest.approx([0, 0], abs=1e-7)
    assert not torch.equal(weights(trainer.agent)[name], before)


def test_it_resumes_exactly_and_starts_another_run(tmp_path):
    trainer = small("PPO", ENV, **OWN).learn(64)
    folder = trainer.save(tmp_path)
    assert_same_weights(sd.PPO(ENV, init_from=folder, progress=False).agent, trainer.agent)
    resumed = sd.resume(folder, ENV, eval_every=0)
    assert_same_weights(resumed.learn(128).agent, trainer.learn(128).agent)


@pytest.mark.slow
def test_it_is_replayed_as_graphs(simulated, tmp_path):
    assert_graphs_equal_eager("PPO", ENV, tmp_path, "cuda:0", **OWN)
