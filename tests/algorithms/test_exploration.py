"""The noise of SAC, TD3 and DQN: its size, how long it lasts, and that a resume keeps it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from samedevice.nn.distributions import SDE_NOISE
from samedevice.placement import download
from tests.accelerate.test_graphs import assert_graphs_equal_eager
from tests.support.envs import Aim, Counter, Strict
from tests.support.teams import Crew, Turns
from tests.support.tensor_envs import Clocks
from tests.support.training import assert_same_weights, next_batch, small

BOX, THREE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


def controls(algorithm, device, on_tensors, rollouts=1, **options):
    """[T, N, 2] actions of an actor whose hidden units are all 1, and whose means are 0."""
    env = Clocks(64, device, actions="control") if on_tensors else partial(Counter, 4, True, BOX)
    options |= {"activation": "relu", "layer_norm": False}
    trainer = small(algorithm, env, device=device, n_envs=64, **options)
    with torch.no_grad():
        first, _, last = trainer.agent.policy.actor
        first.weight.zero_(), first.bias.fill_(1), last.weight.zero_(), last.bias.zero_()
    parts = []
    for _ in range(rollouts):
        actions = next_batch(trainer).actions
        is_array = isinstance(actions["controls"], np.ndarray)
        parts.append((actions if is_array else download(actions))["controls"].copy())
    return np.concatenate(parts)


REPLAY = {"learning_starts": 0, "buffer_size": 2000, "train_freq": 2}
WAYS = pytest.mark.parametrize("on_tensors", [False, True], ids=["arrays", "tensors"])


@WAYS
def test_td3s_noise_has_its_deviation(device, on_tensors):
    noise = controls("TD3", device, on_tensors, 2, noise_std=0.2, **REPLAY)
    assert noise.std() == pytest.approx(0.2, rel=0.1)
    assert abs(np.corrcoef(noise[1].ravel(), noise[2].ravel())[0, 1]) < 0.25


@WAYS
def test_ornstein_uhlenbeck_noise_drifts_and_starts_anew_with_an_episode(device, on_tensors):
    options = REPLAY | {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5}
    noise = controls("TD3", device, on_tensors, 3, **options)
    assert noise[2].std() == pytest.approx(0.05 * 3**0.5, rel=0.2)
    assert (noise[2] - noise[1]).std() == pytest.approx(0.05, rel=0.2)
    if not on_tensors:  # whose episodes all last 4 steps
        assert noise[4].std() == pytest.approx(0.05, rel=0.2)


@WAYS
@pytest.mark.parametrize(("freq", "redrawn"), [(3, [3]), (-1, [2, 4])])
def test_gsde_keeps_its_noise_for_so_many_steps(device, on_tensors, freq, redrawn):
    options = {"use_sde": True, "sde_sample_freq": freq, "log_std_init": -1, "n_steps": 2}
    noise = controls("PPO", device, on_tensors, 3, **options)
    assert [t for t in range(1, 6) if (noise[t] != noise[t - 1]).any()] == redrawn
    assert noise.std() == pytest.approx(8**0.5 / np.e, rel=0.15)


@pytest.mark.parametrize("at_warmup", [True, False])
def test_gsde_in_the_warm_up_and_for_whole_episodes(at_warmup):
    options = {"use_sde": True, "use_sde_at_warmup": at_warmup, "train_freq": (1, "episode")}
    noise = controls("SAC", "cpu", False, 6, **options)
    redrawn = [t for t in range(1, 6) if (noise[t] != noise[t - 1]).any()]
    assert redrawn == ([4] if at_warmup else [1, 2, 3, 4, 5])


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_gsde_is_stable_baselines3s(algorithm):
    library = pytest.importorskip("stable_baselines3.common.distributions")
    policy = small(algorithm, partial(Strict, "vector", "box"), use_sde=True).agent.policy
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    actor, seen, noise = policy.actor, draw(5, 3), draw(5, 8, 2)
    actor.log_std.data = draw(8, 2) - 2
    theirs = library.StateDependentNoiseDistribution(2, squash_output=algorithm == "SAC")
    hidden = actor[1](actor[0](seen))
    theirs.proba_distribution(actor[2](hidden), actor.log_std, hidden)
    theirs.exploration_matrices = noise * actor.log_std.exp()
    ours = policy({"real": seen, SDE_NOISE: noise.flatten(1)}, True)
    torch.testing.assert_close(ours["controls"], theirs.sample())
    torch.testing.assert_close(ours["outputs"][:, 2:].exp(), theirs.distribution.stddev)
    if algorithm == "PPO":
        log_probs, _ = policy.head.log_prob(ours["outputs"], None, ours)
        torch.testing.assert_close(log_probs, theirs.log_prob(ours["controls"]))
        entropy = policy.head.mean_entropy(None, None, ours["outputs"])
        torch.testing.assert_close(entropy, theirs.entropy().mean())


def test_the_first_ratio_is_one_with_gsde_masks_and_memory(device):
    options = {"use_sde": True, "memory": "gru", "n_epochs": 1, "batch_size": 32, "device": device}
    trainer = small("PPO", partial(Strict, "nested", "mixed", "info"), **options)
    assert trainer.step()["approx_kl"] < 1e-9 and trainer.step()["approx_kl"] < 1e-9


def test_a_resumed_run_goes_on_with_the_same_matrices(tmp_path):
    env, options = partial(Strict, "vector", "mixed"), {"use_sde": True, "sde_sample_freq": 7}
    trainer = small("SAC", env, **options).learn(200)
    resumed = sd.resume(trainer.save(tmp_path), env, eval_every=0)
    assert_same_weights(resumed.learn(400).agent, trainer.learn(400).agent)


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("PPO", partial(Strict, "image", "mixed", "info")),
        ("SAC", partial(Strict, "vector", "box")),
    ],
)
def test_gsde_is_replayed_as_graphs(algorithm, env, simulated, tmp_path):
    assert_graphs_equal_eager(algorithm, env, tmp_path, "cuda:0", use_sde=True, sde_sample_freq=7)


def test_of_a_team_those_with_continuous_actions_use_gsde():
    trainer = small("POCA", partial(Crew, "vector", "box", None, "discrete"), use_sde=True)
    trainer.step()
    with_sde, without = (member.actor for member in trainer.agent.policy.members)
    assert (with_sde.log_std != -2).any() and not hasattr(without, "log_std")


@WAYS
@pytest.mark.parametrize("repeat", [0, 0.8])
def test_dqn_repeats_its_random_actions(device, on_tensors, repeat):
    env = Clocks(200, device, actions="choice") if on_tensors else partial(Counter, 9, True, THREE)
    options = REPLAY | {"exploration_repeat": repeat, "use_masking": False, "n_envs": 200}
    actions = next_batch(small("DQN", env, device=device, **options)).actions
    first, second = np.array(actions["choices"].tolist())
    assert (first == second).mean() == pytest.approx(repeat + (1 - repeat) / 3, abs=0.1)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("algorithm", ["SAC", "PPO"])
def test_gsde_learns(algorithm):
    options = {"net_arch": [32], "n_envs": 16, "batch_size": 64, "learning_rate": 0.01}
    options |= {"n_steps": 8} if algorithm == "PPO" else {"train_freq": 1, "learning_starts": 200}
    trainer = small(algorithm, Aim, use_sde=True, sde_sample_freq=1, **options).learn(2500)
    assert sd.evaluate(trainer.agent, episodes=30).mean_return > -0.2  # the middle scores -0.5


@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC"])
def test_gsde_is_refused_for_discrete_actions(algorithm):
    with pytest.raises(sd.SamedeviceError, match="adds noise to continuous actions"):
        small(algorithm, "CartPole-v1", use_sde=True)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_a_soft_policys_noise_has_the_correlation_asked_for_and_stays_standard(correlation):
    actions = []
    env = gym.wrappers.TransformAction(
        gym.make("Pendulum-v1"), lambda action: actions.append(action[0]) or action, None
    )
    options = {"n_envs": None, "learning_starts": 3000, "buffer_size": 4000}
    small("SAC", env, noise_correlation=correlation, **options).learn(3000)
    noise = np.arctanh(np.clip(np.array(actions) / 2, -0.9999, 0.9999))
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(correlation, abs=0.05)
    assert noise.std() == pytest.approx(1 if correlation else 0.91, abs=0.12)  # uniform: π / √12


def test_agents_that_take_turns_each_have_noise_that_drifts():
    class Steering(Turns):
        def action_space(self, agent):
            return BOX

    options = {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.5, "train_freq": 600}
    trainer = small("TD3", Steering, **REPLAY | options | {"buffer_size": 5000})
    trainer.agent.policy.members[0].actor[-1].weight.detach().zero_()
    trainer.agent.policy.members[0].actor[-1].bias.detach().zero_()
    batch = next_batch(trainer)
    noise, starts = batch.actions["controls"][:, 0], batch.starts[:-1, 0]
    seconds = np.flatnonzero(starts[:-1] & ~starts[1:]) + 1
    assert noise[seconds].std() == pytest.approx(0.05 * 2**0.5, rel=0.15)
    assert (noise[seconds] - noise[seconds - 1]).std() == pytest.approx(0.05, rel=0.15)
