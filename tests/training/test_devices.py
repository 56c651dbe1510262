"""Placement, proved on the simulated GPU."""

import itertools
from functools import partial

import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from samedevice.algorithms import ppo
from tests.support.envs import ACTIONS, OBSERVATIONS, Counter, Strict
from tests.support.training import (
    ALGORITHMS,
    ROOT,
    assert_same_weights,
    assert_stepped_on,
    collector_of,
    small,
)

PLACES = [("cuda:0", None), ("cuda:1", None), ("cuda:1", "cpu")]
TASKS = [
    "CartPole-v1",
    "Pendulum-v1",
    f"{ROOT}/examples/envs/packing.py:PackingEnv",
    f"{ROOT}/examples/envs/dials.py:DialsEnv",
]


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("device", "actor_device"), PLACES)
@pytest.mark.parametrize("env", TASKS, ids=["cartpole", "pendulum", "packing", "dials"])
@pytest.mark.parametrize(
    "options",
    [{"n_steps": 8, "n_epochs": 2, "batch_size": 32}, pytest.param({}, marks=pytest.mark.slow)],
    ids=["short", "defaults"],
)
def test_two_iterations_give_the_cpus_weights(simulated, env, device, actor_device, options):
    common = {"seed": 0, "progress": False, "fused": False, **options}
    on_cpu = sd.PPO(env, device="cpu", **common)
    on_gpu = sd.PPO(env, device=device, actor_device=actor_device, **common)
    for trainer in (on_cpu, on_gpu) * 2:
        trainer.step()
    assert_stepped_on(on_gpu, device)
    assert str(collector_of(on_gpu).policy.device) == (actor_device or device)
    assert_same_weights(on_cpu.agent, on_gpu.agent, tolerance=1e-4)
    assert bool(simulated.operators["cuda:0"]) == (device == "cuda:0")


@pytest.mark.parametrize("actor_device", [None, "cpu"])
@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_off_policy_weights_follow_the_cpus(simulated, algorithm, actor_device):
    on_cpu = small(algorithm, Strict, fused=False).learn(400)
    on_gpu = small(algorithm, Strict, device="cuda:1", actor_device=actor_device).learn(400)
    assert_same_weights(on_cpu.agent, on_gpu.agent, tolerance=1e-4)


def test_a_stray_tensor_in_the_trainer_is_caught(monkeypatch):
    surrogate = ppo.clipped_surrogate
    monkeypatch.setattr(ppo, "clipped_surrogate", lambda r, a, c: surrogate(r, a.cpu(), c))
    small("PPO", Strict, fused=False).step()
    with pytest.raises(RuntimeError, match="same device"), sd.simulate() as gpu:
        small("PPO", Strict, device="cuda").step()
    assert gpu.findings[0].tensors[0].device == "cpu"


def combinations():
    """All of them in the slow tier. The quick tier takes a stride that meets every value."""
    every = itertools.product(
        ALGORITHMS,
        OBSERVATIONS,
        ACTIONS,
        [None, "observation", "info", "method"],
        [None, "lstm", "gru"],
    )
    for index, values in enumerate(v for v in every if v[2] != "box" or v[3] is None):
        marks = [] if index % 23 == 0 else [pytest.mark.slow]
        yield pytest.param(*values, marks=marks + [pytest.mark.sample] * (index % 11 == 0))


@pytest.mark.parametrize(
    ("algorithm", "observation", "action", "mask", "memory"), list(combinations())
)
@pytest.mark.sweep(3)
def test_everything_combines(simulated, algorithm, observation, action, mask, memory):
    env = partial(Strict, observation, action, mask)
    options = {"memory": memory, "device": "cuda", "n_envs": 8}
    options |= {"n_steps": 4} if algorithm == "PPO" else {"train_freq": 13}
    if algorithm == "DQN" and action in ("box", "mixed"):
        with pytest.raises(sd.SamedeviceError, match="Use SAC or PPO"):
            small(algorithm, env, **options)
        return
    trainer = small(algorithm, env, **options)
    trainer.step()
    assert_stepped_on(trainer, "cuda:0")
    assert sd.evaluate(trainer.agent, episodes=1).mean_length > 1


def test_sac_refuses_unbounded_actions():
    with pytest.raises(sd.SamedeviceError, match="finite bounds"):
        small("SAC", partial(Counter, action_space=spaces.Box(-torch.inf, torch.inf, (1,))))


def crossings(gpu, trainer):
    trainer.step()
    before = gpu.transfers.to_device, gpu.transfers.to_host
    trainer.step()
    return gpu.transfers.to_device - before[0], gpu.transfers.to_host - before[1]


@pytest.mark.parametrize("n_epochs", [1, 3])
def test_ppo_crosses_once_each_way_a_step_and_never_inside_an_update(simulated, n_epochs):
    env = partial(Strict, "nested", "mixed", "info")
    options = {"memory": "lstm", "device": "cuda", "n_steps": 10, "n_epochs": n_epochs}
    # Up: the steps, the unseen observations, the rollout, all minibatches' indices and the
    # normaliser.
    # Down: the steps, the estimates and the metrics.
    assert crossings(simulated, small("PPO", env, **options)) == (10 + 4, 10 + 2)
    # Up: the rollout, the indices and the normaliser. Down: the weights and the metrics.
    assert crossings(simulated, small("PPO", env, actor_device="cpu", **options)) == (3, 2)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_a_replayed_minibatch_crosses_once(simulated, algorithm):
    trainer = small(algorithm, partial(Strict, "nested", mask="info"), device="cuda")
    assert crossings(simulated, trainer) == (100 + 4 + 1, 100 + 1)


def test_writes_to_a_buffer_on_the_device_are_batched(simulated):
    options = {"train_freq": 1, "buffer_size": 5000, "learning_starts": 10**6, "norm_obs": False}
    options["learning_rate"] = 1e-3
    env = partial(Counter, truncates=False)
    trainer = small("DQN", env, device="cuda", buffer_device="device", **options).learn(2200)
    # An iteration's 100 rollouts are one write: of the observations, and of the actions.
    assert crossings(simulated, trainer) == (2, 0)
