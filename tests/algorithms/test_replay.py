import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import samedevice as sd
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.peers import Peers
from samedevice.algorithms.priorities import SumTree
from tests.support.envs import Strict
from tests.support.training import assert_same_weights, next_batch, small


class Ledger(gym.Env):
    """Observes its step, its length and whether it will terminate. Step t pays t."""

    observation_space = spaces.Box(0, 9, (3,), np.float32)
    action_space = spaces.Discrete(7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length, self.terminates = 0, *self.np_random.integers([1, 0], [7, 2])
        return self.observe()

    def step(self, action):
        self.t += 1
        obs, info = self.observe()
        over = self.t == self.length
        return obs, float(self.t), over and self.terminates, over and not self.terminates, info

    def observe(self):
        obs = np.float32([self.t, self.length, self.terminates])
        return obs, {"action_mask": np.arange(7) == self.t}


def filled(batches, **options):
    trainer = small("DQN", Ledger, norm_obs=False, train_freq=3, gamma=0.5, **options)
    replay = trainer._learner.algorithms[0].replay
    for _ in range(batches):
        replay.add(next_batch(trainer))
    return trainer, replay


def sample(trainer, replay):
    (draw,) = replay.draws(1, trainer.options, 0.0, 1.0, np.random.default_rng(0), Peers())
    return draw, replay.on_device(draw, trainer.options, {})


@given(st.integers(1, 20), st.integers(1, 4), st.integers(14, 60), st.booleans(), st.integers(0, 9))
def test_every_sample_is_a_true_n_step_transition(batches, n_steps, size, prioritized, seed):
    options = {"n_steps": n_steps, "buffer_size": size, "prioritized_replay": prioritized}
    trainer, replay = filled(batches, batch_size=64, seed=seed, **options)
    draw, steps = sample(trainer, replay)
    for row, room in enumerate(replay.ring.room(draw.steps)[1]):
        t, length, terminates = map(int, steps.now["real"][row])
        taken = min(n_steps, length - t, room)
        assert taken >= 1 and steps.now["choices"][row] == t
        assert steps.rewards[row] == sum(0.5**k * (t + 1 + k) for k in range(taken))
        if terminates and t + taken == length:
            assert steps.discounts[row] == 0
        else:
            assert steps.discounts[row] == 0.5**taken
            assert steps.next["real"][row].tolist() == [t + taken, length, terminates]
            assert steps.next["mask"][row].nonzero().item() == t + taken


@given(st.integers(1, 20), st.integers(0, 5), st.integers(14, 60), st.sampled_from(["lstm", "gru"]))
def test_replayed_memory_is_what_the_actor_had(batches, burn_in, size, memory):
    """With fixed weights, features in replay equal those of playing the episode from its start."""
    trainer, replay = filled(batches, memory=memory, burn_in=burn_in, buffer_size=size, n_steps=2)
    policy, (draw, steps) = trainer.agent.policy, sample(trainer, replay)

    def from_the_start(t, length, terminates):
        state = torch.zeros(1, *policy.trunk.state_shape)
        for k in range(int(t) + 1):
            real = torch.tensor([[k, length, terminates]])
            features = policy.features({"real": real, "memory": state})
            state = features.state
        return features.policy[0]

    for part, rows, counts in (
        (steps.now, draw.steps, steps.weights > 0),
        (steps.next, draw.next_rows, steps.weights * steps.discounts > 0),
    ):
        observations = replay.columns.gather({"real": rows})["real"][counts.numpy()].tolist()
        for features, obs in zip(policy.features(part).policy[counts], observations, strict=True):
            torch.testing.assert_close(features, from_the_start(*obs))
    assert steps.weights.mean().item() == pytest.approx(1)
    assert (steps.weights > 0).tolist() == replay.ring.is_step[draw.steps].tolist()


def test_an_abandoned_episode_does_not_lead_into_the_next():
    trainer, replay = filled(1, batch_size=256, n_steps=1)
    trainer._engine.collector.restart()
    replay.add(next_batch(trainer))
    _, steps = sample(trainer, replay)
    change = (steps.next["real"] - steps.now["real"])[steps.discounts > 0]
    assert change.unique(dim=0).tolist() == [[1, 0, 0]]


def test_the_tree_draws_in_proportion():
    tree = SumTree(2000)
    tree.set(np.array([0, 33, 1999, 500]), np.array([1.0, 2.0, 5.0, 9.0]))
    tree.set(np.array([500]), 0.0)
    rows, counts = np.unique(tree.draw(8000, np.random.default_rng(0)), return_counts=True)
    assert rows.tolist() == [0, 33, 1999]
    assert counts / 1000 == pytest.approx([1, 2, 5], abs=0.15)


def test_large_errors_are_replayed_more_and_weigh_less():
    options = {"prioritized_replay_alpha": 0.5, "prioritized_replay_beta": 0.5, "batch_size": 4096}
    trainer, replay = filled(1, prioritized_replay=True, **options)
    draw, _ = sample(trainer, replay)
    replay.reprioritise(draw, np.where(draw.steps == 0, -16.0, 1.0), alpha=0.5)
    draw, steps = sample(trainer, replay)
    assert np.mean(draw.steps == 0) == pytest.approx(4 / (4 + 5), abs=0.03)
    np.testing.assert_allclose(steps.weights, np.where(draw.steps == 0, 0.5, 1), rtol=1e-4)


def test_images_are_kept_once_as_bytes():
    replay = small("DQN", lambda: Strict("image"), buffer_size=200)._learner.algorithms[0].replay
    columns = replay.columns.on_host(slice(None))
    assert {name: array.nbytes for name, array in columns.items()} == {
        "image0": 202 * 12 * 10 * 3,
        "choices": 202 * 8,
    }


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_a_buffer_on_the_device_learns_the_same(algorithm, device):
    options = {"memory": "gru", "prioritized_replay": True, "device": device}
    host, on_device = (
        small(algorithm, lambda: Strict("nested", mask="info"), buffer_device=home, **options)
        for home in ("host", "device")
    )
    assert_same_weights(host.learn(200).agent, on_device.learn(200).agent, tolerance=1e-5)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (10**12, r"at 384 bytes a step, needs [\d,.]+ GiB, but cpu has .* free"),
        (50, "at least 102"),
    ],
)
def test_a_size_that_cannot_work_is_refused_at_the_start(size, message):
    with pytest.raises(sd.SamedeviceError, match=message):
        small("DQN", lambda: Strict("image"), buffer_size=size)


@pytest.mark.parametrize("options", [{}, {"fused": False, "memory": "gru", "train_freq": 20}])
def test_a_long_dqn_run_keeps_its_count_of_updates_and_resumes_exactly(tmp_path, options):
    """Past 2,000 steps an iteration is stored in one piece, and learned from on the way."""
    options = {"train_freq": 2, "buffer_size": 3000, "target_update_interval": 100} | options
    trainer = small("DQN", Strict, steps=2600, **options)
    trainer.learn(callback=lambda trainer, metrics: trainer.steps < 2200).save(tmp_path)
    learner, period = trainer._learner.algorithms[0], 2 * options["train_freq"]
    assert learner.interleaved(Clock(trainer.steps, None))[0].steps == 100
    with sd.resume(tmp_path, Strict, workers=1) as resumed:
        assert_same_weights(resumed.learn().agent, trainer.learn().agent)
    assert learner.optimizer.count == (2600 - 40) // period
    assert learner.replay.ring.is_step.sum() == 2600


def test_a_long_dqn_run_is_the_same_when_it_acts_on_another_device(simulated):
    options = {"train_freq": 20, "buffer_size": 3000, "fused": False}
    apart = small("DQN", Strict, device="cuda", actor_device="cpu", **options).learn(2400)
    assert_same_weights(apart.agent, small("DQN", Strict, **options).learn(2400).agent, 1e-4)
