"""Losses, returns and the optimizer, against values worked out by hand or by PyTorch."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from samedevice.algorithms.base import Clock
from samedevice.algorithms.dqn import action_values
from samedevice.algorithms.minibatches import deal
from samedevice.algorithms.optimizer import Adam
from samedevice.algorithms.ppo import adapted_kl_weight, approximate_kl, clipped_surrogate
from samedevice.algorithms.returns import generalised_advantages
from samedevice.data.rollout import Batch
from tests.support.envs import Counter, Strict
from tests.support.training import small


def test_gae_bootstraps_at_a_time_limit_and_stops_at_either_end():
    rewards, values, next_values, ended = (
        np.array(column)[:, None]
        for column in ([1.0, 2, 3, 4], [1.0, 2, 1, 1], [2.0, 10, 0, 6], [False, True, True, False])
    )
    advantages = generalised_advantages(rewards, values, next_values, ended, 0.5, 0.5)
    assert advantages.ravel().tolist() == [1 + 0.25 * 5, 5, 2, 6]


def test_the_surrogate_is_clipped_only_where_that_is_pessimistic():
    ratio = torch.tensor([1.5, 1.5, 0.5, 0.5], requires_grad=True)
    loss = clipped_surrogate(ratio, torch.tensor([1.0, -1, 1, -1]), clip=0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8) / 4)
    assert ratio.grad.tolist() == [0, 0.25, -0.25, 0]


def test_the_kl_estimate_and_its_penalty():
    assert approximate_kl(torch.tensor([2.0, 1.0]).log()) == pytest.approx((1 - math.log(2)) / 2)
    assert [adapted_kl_weight(1.0, kl, 0.01) for kl in (0.02, 0.012, 0.005)] == [2, 1, 0.5]


def test_target_kl_ends_an_update_early(device):
    trainer = small("PPO", Strict, n_epochs=5, target_kl=1e-9, device=device)
    assert trainer.step()["epochs"] == 1
    trainer.set(target_kl=100)
    assert trainer.step()["epochs"] == 5


def test_the_kl_penalty_holds_the_policy_back_and_adapts(device):
    options = {"n_epochs": 8, "learning_rate": 0.02, "clip_range": 10, "device": device}
    free, held = (small("PPO", Strict, kl_coef=c, kl_target=1e-6, **options) for c in (0, 20))
    first = held.step()
    assert first["approx_kl"] < free.step()["approx_kl"] / 5
    assert (first["kl_coef"], held.step()["kl_coef"]) == (20, 40)


def test_schedules_follow_the_runs_progress(device):
    seen = []
    trainer = small("PPO", Strict, learning_rate="lin_0.004", clip_range="lin_0.4", device=device)
    trainer.learn(
        128, lambda _, metrics: seen.extend((metrics["learning_rate"], metrics["clip_range"]))
    )
    assert seen == pytest.approx([0.004, 0.4, 0.003, 0.3, 0.002, 0.2, 0.001, 0.1])


def test_exploration_falls_over_its_part_of_the_run():
    options = {"exploration_fraction": 0.5, "exploration_final_eps": 0.2}
    learner = small("DQN", Strict, **options)._learner.algorithms[0]
    rates = [learner.sampling(Clock(steps, 1000)).epsilon for steps in (0, 250, 900)]
    assert rates == pytest.approx([1, 0.6, 0.2])


def test_dueling_branching_values_maximise_over_legal_choices_only():
    env = Counter(action_space=spaces.MultiDiscrete([2, 3]))
    policy = small("DQN", env, n_envs=1, net_arch=[]).agent.policy
    policy.actor.bias0.data[:] = torch.tensor([1.0, 2, 9, 3, 0])
    policy.critic.bias0.data[:] = 10
    inputs = {"vector": torch.zeros(1, 1), "mask": torch.tensor([[True, True, False, True, True]])}
    assert action_values(policy, inputs).item() == 10 + (2 - 3) + (3 - 3)
    assert action_values(policy, inputs, torch.tensor([[0, 2]])).item() == 10 + (1 - 3) + (0 - 3)


def test_the_temperature_moves_the_entropy_towards_its_target(device):
    def after_one_iteration(target):
        trainer = small("SAC", lambda: Strict(action="mixed"), target_entropy=target, device=device)
        return trainer.step()["ent_coef"]

    assert after_one_iteration(-50) < 0.1 < after_one_iteration(50)


def test_adam_equals_pytorchs_with_clipping_and_every_layout(device):
    torch.manual_seed(0)
    convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    ours = nn.ModuleList([convolution, nn.GRU(12, 2)])
    theirs, image = copy.deepcopy(ours), torch.randn(4, 2, 3, 3)
    adam, reference = Adam([ours.to(device)], eps=1e-8), torch.optim.Adam(theirs.parameters(), 0.01)

    def loss(network, image):
        return network[1](network[0](image).flatten(1))[0].sum() * 10

    for _ in range(3):
        adam.backpropagate(loss(ours, image.to(device)))
        adam.step(0.01, max_grad_norm=0.5)
        reference.zero_grad()
        loss(theirs, image).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        reference.step()
    assert adam.count.device == torch.device(device)
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0, check_device=False
    )


@given(st.integers(0, 99), st.integers(1, 9), st.integers(2, 12), st.sampled_from([None, 1, 3, 50]))
def test_an_epoch_holds_each_row_once_and_no_sequence_crosses_an_episode(seed, steps, size, length):
    rng = np.random.default_rng(seed)
    starts = rng.random((steps, 3)) < 0.3
    batch = Batch({}, np.concatenate([starts, starts[:1]]), {}, np.zeros(starts.shape), starts)
    plans = deal(batch, size, length, rng)
    assert sorted(np.concatenate([rows for rows, _ in plans])) == list(range(starts.size))
    assert all(len(rows) == size for rows, _ in plans[:-1]) and len(plans[-1][0]) > 1
    for rows, firsts in plans if length else ():
        assert firsts[0] and not starts.ravel()[rows[~firsts]].any()
        assert (np.diff(rows)[~firsts[1:]] == 3).all()
        assert np.diff(np.flatnonzero(firsts), append=len(rows)).max() <= length
