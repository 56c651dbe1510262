"""Faults that other RL libraries have had, and that raise no error. One test for each.

The traps of users' networks are in nn/test_custom_encoder.py, those of checkpoints in
runs/test_resume.py, and those of replay in data/test_replay.py.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from tests.support.envs import VECTOR, Counter, Strict
from tests.support.training import (
    ALGORITHMS,
    algorithm_of,
    assert_same_weights,
    next_batch,
    small,
    weights,
)


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("truncates", [True, False])
def test_a_time_limit_bootstraps_from_the_last_observation(truncates, memory, device):
    env = partial(Counter, length=2, truncates=truncates)
    trainer = small("PPO", env, n_steps=5, memory=memory, device=device)
    estimates, policy = next_batch(trainer).estimates, trainer.agent.policy
    state, values = memory and torch.zeros(1, *policy.trunk.state_shape, device=device), []
    for t in 0.0, 1.0, 2.0:
        features = policy.features({"real": torch.tensor([[t]], device=device), "memory": state})
        state = features.state
        values.append(policy.critic(features.value).item())
    first, second, last = values[0], values[1], values[2] if truncates else 0
    assert estimates["values"][:, 1] == pytest.approx([first, second] * 2 + [first], abs=1e-6)
    assert estimates["next_values"][:, 1] == pytest.approx([second, last] * 2 + [second], abs=1e-6)


def test_a_step_that_both_terminates_and_truncates_is_terminal():
    batch = next_batch(small("PPO", lambda: gym.wrappers.TimeLimit(Counter(2, False), 2)))
    assert batch.ended.any() and not batch.estimates["next_values"][batch.ended].any()


def test_a_reset_is_not_a_step():
    env = Counter(length=3)
    trainer = small("PPO", env, n_envs=1, n_steps=7)
    batch = next_batch(trainer)
    assert batch.observations["real"].ravel().tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert batch.rewards.ravel().tolist() == [1] * 7 and len(env.received) == 7


def test_estimating_the_future_does_not_advance_memory(device):
    trainer = small("PPO", partial(Counter, length=50), n_steps=3, memory="gru", device=device)
    in_two = np.concatenate([next_batch(trainer).memory for _ in range(2)])
    whole = small("PPO", partial(Counter, length=50), n_steps=6, memory="gru", device=device)
    np.testing.assert_allclose(in_two, next_batch(whole).memory, atol=1e-6)
    assert in_two[3].any()


@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
def test_the_first_ratio_is_one_with_masks_memory_and_a_moving_normaliser(memory, device):
    options = {"n_epochs": 1, "batch_size": 32, "learning_rate": 0.1, "memory": memory}
    trainer = small("PPO", lambda: Strict("nested", "mixed", "info"), device=device, **options)
    assert [trainer.step()["approx_kl"] for _ in range(3)] == pytest.approx([0] * 3, abs=1e-7)


def only(choice):
    class Only(Counter):
        def action_masks(self):
            return np.arange(2) == choice

    return Only


def test_masks_apply_to_the_loss(device):
    trainer = small("PPO", only(1), ent_coef=1.0, kl_coef=1.0, device=device)
    before, metrics = weights(trainer.agent), trainer.step()
    assert metrics["entropy"] == metrics["approx_kl"] == 0
    assert torch.equal(weights(trainer.agent)["actor.2.bias"], before["actor.2.bias"])


@pytest.mark.parametrize("double", [True, False])
def test_masks_apply_to_dqns_target(double, device):
    trainer = small("DQN", only(1), double=double, dueling=False, device=device)
    for network in trainer.agent.policy, algorithm_of(trainer).target:
        network.actor[2].bias.data[0] = 1e6
    assert trainer.step()["value_loss"] < 10


def test_a_mask_is_no_input_to_the_network():
    state = small("PPO", lambda: Strict(mask="observation")).agent.state_dict()
    assert state["normaliser.shift"].shape == (3,) and state["actor.0.weight"].shape == (8, 3)


def test_the_environment_gets_the_clipped_action_and_the_batch_keeps_the_sample():
    env = Counter(action_space=spaces.Box(-1, 1, (1,)))
    sampled = next_batch(small("PPO", env, n_envs=1, log_std_init=2)).actions["controls"].ravel()
    assert np.abs(sampled).max() > 1
    np.testing.assert_array_equal(np.ravel(env.received), sampled.clip(-1, 1))


def test_dict_keys_are_bound_by_name():
    trainer = small("PPO", lambda: Strict(spaces.Dict(b=VECTOR, a=spaces.Box(0, 1, (3,))), "box"))
    obs = {"a": np.float32([1, 0, 0]), "b": np.float32([5, 6, 7])}
    np.testing.assert_array_equal(
        trainer.agent.act(obs), trainer.agent.act(dict(reversed(obs.items())))
    )
    reordered = Strict(spaces.Dict(a=spaces.Box(0, 1, (3,)), b=VECTOR), "box")
    assert sd.evaluate(trainer.agent, reordered, 1).mean_length > 1


def test_an_observation_that_the_environment_overwrites_is_copied():
    class Reuses(Counter):
        def step(self, action):
            obs, *rest = super().step(action)
            self.shared[:] = obs
            return self.shared, *rest

        shared = np.zeros(1, np.float32)

    batch = next_batch(small("PPO", Reuses, n_steps=3))
    assert batch.observations["real"][:, 0, 0].tolist() == [0, 1, 2, 0]
    assert batch.last_observations["real"].ravel().tolist() == [3, 3]


def test_the_agent_owns_its_memory_and_frames(device):
    agent = small(
        "PPO", lambda: Strict(action="box"), memory="lstm", frame_stack=2, device=device
    ).agent
    first = [agent.act(np.ones(3)).tolist() for _ in range(2)]
    sd.evaluate(agent, episodes=1)
    third = agent.act(np.ones(3)).tolist()
    agent.reset()
    assert [agent.act(np.ones(3)).tolist() for _ in range(3)] == [*first, third]
    assert first[0] != first[1] != third


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_changed_option_holds_from_the_next_gradient_step(algorithm, device):
    trainer = small(algorithm, Strict, norm_obs=False, device=device)
    trainer.step()
    trainer.set(learning_rate=0)
    before = weights(trainer.agent)
    assert trainer.step()["learning_rate"] == 0
    torch.testing.assert_close(weights(trainer.agent), before, rtol=0, atol=0)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("default", "learner"), [("cuda:1", "cpu"), ("cuda:1", "cuda:0")])
def test_nothing_relies_on_the_default_device_or_dtype(simulated, algorithm, default, learner):
    def build():
        return small(
            algorithm,
            lambda: Strict("nested", mask="info"),
            memory="gru",
            device=learner,
            steps=64 if algorithm == "PPO" else 400,
        )

    with torch.device(default), torch.no_grad():
        torch.set_default_dtype(torch.float64)
        try:
            trainer = build()
            trainer.step()
        finally:
            torch.set_default_dtype(torch.float32)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(trainer.step).result()
    assert_same_weights(trainer.agent, build().learn().agent)


def test_global_state_is_left_as_it_was():
    torch.set_num_threads(2)
    try:
        before = torch.get_rng_state(), np.random.get_state()[1].copy()
        small("PPO", Strict).learn(32)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.equal(torch.get_rng_state(), before[0])
    np.testing.assert_array_equal(np.random.get_state()[1], before[1])
