"""Every kernel gives what autograd gives."""

import os
import shutil

import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import samedevice as sd
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.minibatches import Minibatches
from samedevice.kernels.arrays import LossSettings
from samedevice.kernels.compiling import announced
from samedevice.kernels.layers import tanh
from samedevice.kernels.products import multiply
from samedevice.nn.plain import APPRAISED_AT_ONCE, plain_view
from tests.support.envs import ACTIONS, VECTOR, Strict
from tests.support.training import ROOT, assert_same_weights, command, next_batch, small

FLAT = spaces.Dict(x=VECTOR, k=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2))
NETWORKS = st.fixed_dictionaries(
    {
        "net_arch": st.lists(st.integers(1, 9) | st.integers(15, 37), max_size=3),
        "activation": st.sampled_from(["tanh", "relu"]),
        "norm_obs": st.booleans(),
        "frame_stack": st.integers(1, 2),
    }
)
MASKS = st.sampled_from([None, "info"])
SETTINGS = st.builds(
    LossSettings,
    clip=st.sampled_from([0.05, 0.3]),
    value_clip=st.sampled_from([np.inf, 0.1]),
    vf_coef=st.sampled_from([0.0, 0.5]),
    ent_coef=st.sampled_from([0.0, 0.3]),
    kl_coef=st.sampled_from([0.0, 2.0]),
)


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    scale = max(1.0, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale)


@given(NETWORKS, st.sampled_from(list(ACTIONS)), MASKS, SETTINGS, st.sampled_from([1.0, 3000.0]))
def test_ppo_gradients(network, action, mask, settings, logit_scale):
    trainer = small("PPO", lambda: Strict(FLAT, action, mask), **network)
    trainer.step()
    learner, policy = trainer._learner.algorithms[0], trainer.agent.policy
    policy.actor.layers[-1][0].data[:, : policy.head.scores] *= logit_scale
    batch = next_batch(trainer)
    shifts = np.random.default_rng(0).normal(0, 0.2, (2, *batch.rewards.shape))
    targets = learner.targets(batch)
    targets["old_log_probs"] = batch.estimates["log_probs"] + shifts[0]
    targets["old_values"] = batch.estimates["values"] + shifts[1]
    minibatches = Minibatches(batch, targets, learner, batch_size=32)

    trainer.set(learning_rate=0, max_grad_norm=None)
    (gradient,), results = learner.optimizer.gradients, []
    for run_epoch in learner._fused_epoch, learner._epoch:
        gradient.fill_(torch.nan)
        log_ratio = run_epoch(minibatches, 0, settings, Clock(0, None))
        losses = [*map(learner.take_metrics().get, ["policy_loss", "value_loss", "entropy"])]
        results.append((log_ratio, gradient.clone(), *torch.tensor(losses)))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@given(
    NETWORKS,
    st.sampled_from(["discrete", "multidiscrete", "multibinary"]),
    MASKS,
    st.fixed_dictionaries(
        dict.fromkeys(["double", "dueling", "prioritized_replay"], st.booleans())
    ),
)
def test_dqn_gradients(network, action, mask, options):
    options = options | network | {"max_grad_norm": None, "learning_rate": 0.05}
    trainer = small("DQN", lambda: Strict(FLAT, action, mask), **options)
    trainer.step()
    learner = trainer._learner.algorithms[0]
    (draw,) = learner.draws(1, Clock(0, None))
    results = []
    for fused in True, False:
        trainer.set(fused=fused, learning_rate=0)
        learner.optimizer.gradients[0].fill_(torch.nan)
        errors = learner.learn(draw, Clock(0, None))
        loss = torch.tensor(learner.end_iteration([next_batch(trainer)])["value_loss"])
        results.append((errors, loss, learner.optimizer.gradients[0].clone()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@given(NETWORKS, st.booleans(), st.sampled_from(["auto_0.5", 0.2]), st.sampled_from([1.0, 30.0]))
def test_sac_gradients(network, prioritized_replay, ent_coef, output_scale):
    options = network | {"prioritized_replay": prioritized_replay, "ent_coef": ent_coef}
    trainer = small("SAC", lambda: Strict(FLAT, "box"), n_steps=2, **options)
    trainer.step()
    trainer.set(learning_rate=0)
    learner, results = trainer._learner.algorithms[0], []
    trainer.agent.policy.actor.layers[-1][1].data *= output_scale
    (draw,) = learner.draws(1, Clock(0, None))
    normal = learner.rng.standard_normal((2, 16, 2), np.float32)
    for learn in learner._learn_fused, learner._learn:
        learner.optimizer.gradients[0].fill_(torch.nan)
        errors = learn(draw, normal, Clock(0, None))
        metrics = torch.tensor([value for _, value in sorted(learner.take_metrics().items())])
        results.append((errors, metrics, learner.optimizer.gradients[0].clone()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("algorithm", "action"), [("PPO", "mixed"), ("DQN", "multidiscrete"), ("SAC", "box")]
)
def test_a_run_acts_and_learns_the_same_on_both_paths(algorithm, action):
    def agent(fused):
        return small(algorithm, lambda: Strict(FLAT, action, "info"), fused=fused).learn(400).agent

    assert plain_view(agent(True).policy) is not None
    assert_same_weights(agent(True), agent(False), tolerance=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "action"), [("PPO", "mixed"), ("DQN", "multidiscrete"), ("SAC", "box")]
)
def test_kernels_make_room_when_the_batch_size_changes(algorithm, action):
    def agent(fused):
        trainer = small(algorithm, lambda: Strict(FLAT, action), fused=fused)
        for batch_size in 8, 31, 5:
            trainer.set(batch_size=batch_size)
            trainer.step()
        return trainer.agent

    assert_same_weights(agent(True), agent(False), tolerance=1e-5)


def test_a_long_rollout_is_appraised_in_parts():
    fused, plain = (
        next_batch(small("PPO", Strict, n_steps=APPRAISED_AT_ONCE + 3, fused=fused)).estimates
        for fused in (True, False)
    )
    for name in "values", "next_values", "log_probs":
        assert_close(fused[name], torch.from_numpy(plain[name]))


compiled_multiply = numba.njit(lambda a, b, product: multiply(a, b, product))
SIDES = st.integers(1, 40) | st.sampled_from([64, 130])


@given(SIDES, SIDES, SIDES, st.booleans())
def test_a_product_is_right_and_writes_nothing_beside_itself(rows, depth, columns, is_transposed):
    rng = np.random.default_rng(0)
    a, b = (np.float32(rng.integers(-9, 9, shape)) for shape in [(rows, depth), (depth, columns)])
    padded = np.full((rows + 8, columns), np.nan, np.float32)
    compiled_multiply(np.asfortranarray(a) if is_transposed else a, b, padded[4:-4])
    np.testing.assert_array_equal(padded[4:-4], a @ b)
    assert np.isnan(padded[:4]).all() and np.isnan(padded[-4:]).all()


@given(st.sampled_from([None, 0.01, 1e3]), st.integers(0, 99))
def test_adam(max_grad_norm, seed):
    fused, plain = (small("PPO", Strict)._learner.algorithms[0].optimizer for _ in range(2))
    for gradient in np.random.default_rng(seed).normal(size=(5, len(fused.weights[0]))):
        for optimizer, step in (fused, fused.step_in_kernel), (plain, plain.step):
            optimizer.gradients[0].copy_(torch.from_numpy(gradient))
            step(0.1, max_grad_norm)
    for name in "weights", "means", "squares":
        assert_close(getattr(fused, name)[0], getattr(plain, name)[0])


def test_tanh_is_right_to_float32s_precision():
    points = np.float32([0, 1e-20, -1e-4, *np.linspace(-12, 12, 999), np.inf, -np.inf, np.nan])
    compiled = numba.njit(lambda x: tanh(x))
    np.testing.assert_allclose([*map(compiled, points)], np.tanh(points), rtol=1e-6)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC"])
def test_a_weight_that_is_not_a_number_stops_the_run(algorithm, activation):
    action = "box" if algorithm == "SAC" else "discrete"
    trainer = small(algorithm, lambda: Strict("vector", action, "info"), activation=activation)
    trainer.step()
    trainer.agent.policy.actor.weight0.data[0, 0] = torch.nan
    with pytest.raises(sd.SamedeviceError, match="diverged"):
        trainer.step()


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "fused kernels"),
        ({"fused": False}, "autograd (as asked)"),
        ({"memory": "gru"}, "autograd (for memory)"),
    ],
)
def test_the_run_says_which_path_it_took(options, path):
    assert path in repr(small("PPO", Strict, **options))


@pytest.mark.slow
def test_compiling_is_announced_and_cached_where_the_install_cannot_be_written(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "src/samedevice", tmp_path / "samedevice", ignore=ignored)
    (package / "kernels/__pycache__").touch()  # which stops even an administrator
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA", "PYTHONPATH"], str(tmp_path))
    for is_first in True, False:
        words = "train", "ppo", "CartPole-v1", "--steps", "1k"
        result = command(*words, cwd=tmp_path, env=os.environ | homes)
        assert result.returncode == 0 and ("kernels, once" in result.stderr) == is_first


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
@pytest.mark.slow
def test_kernels_run_as_python_where_a_user_has_turned_numba_off(algorithm, tmp_path):
    env = "Pendulum-v1" if algorithm == "sac" else "CartPole-v1"
    brief = ["--n-steps", "8"] if algorithm == "ppo" else ["--learning-starts", "180"]
    words = "train", algorithm, env, "--steps", "200", "--net-arch", "16", "--batch-size", "8"
    result = command(*words, *brief, cwd=tmp_path, env=os.environ | {"NUMBA_DISABLE_JIT": "1"})
    assert result.returncode == 0 and "fused kernels" in result.stderr, result.stderr


def test_a_users_own_compilation_is_not_announced():
    @numba.experimental.jitclass([("x", numba.int64)])
    class Cell:
        def __init__(self):
            self.x = 3

    said = []
    with announced(said.append):
        assert Cell().x == 3
    assert said == []
