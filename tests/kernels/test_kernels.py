"""Every kernel gives what autograd gives."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.minibatches import Minibatches
from samedevice.algorithms.ppo import ppo_loss
from samedevice.kernels.ppo import LossSettings, backpropagate
from samedevice.policy.plain import plain_view
from tests.support.envs import ACTIONS, VECTOR, Strict
from tests.support.training import assert_same_weights, next_batch, small

FLAT = spaces.Dict(x=VECTOR, k=spaces.MultiDiscrete([2, 3]), b=spaces.MultiBinary(2))
NETWORKS = st.fixed_dictionaries(
    {
        "net_arch": st.lists(st.integers(1, 9), max_size=3),
        "activation": st.sampled_from(["tanh", "relu"]),
        "norm_obs": st.booleans(),
        "frame_stack": st.integers(1, 2),
    }
)
MASKS = st.sampled_from([None, "info"])
SETTINGS = st.builds(
    LossSettings,
    clip=st.sampled_from([0.05, 0.3]),
    value_clip=st.sampled_from([None, 0.1]),
    vf_coef=st.sampled_from([0.0, 0.5]),
    ent_coef=st.sampled_from([0.0, 0.3]),
    kl_coef=st.sampled_from([0.0, 2.0]),
)


def assert_close(actual, expected):
    expected = np.asarray(expected.detach())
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

    loss, expected = ppo_loss(policy, next(minibatches.epoch()), settings)
    learner.optimizer.backpropagate(loss)
    (gradient,) = learner.optimizer.gradients
    expected["gradient"] = gradient.clone()
    gradient.fill_(torch.nan)
    parts = backpropagate(plain_view(policy), next(minibatches.epoch_on_host(0)), settings)
    for name, value in (parts | {"gradient": gradient}).items():
        assert_close(value, expected[name])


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
    draw = learner.replay.draw(trainer.options, 0.0, 1.0, learner.rng, learner.peers)
    results = []
    for fused in True, False:
        trainer.set(fused=fused, learning_rate=0)
        learner.optimizer.gradients[0].fill_(torch.nan)
        errors = learner.learn(draw, Clock(0, None))
        loss = torch.tensor(learner.end_iteration([next_batch(trainer)])["value_loss"])
        results.append((errors, loss, learner.optimizer.gradients[0].clone()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("algorithm", "action"), [("PPO", "mixed"), ("DQN", "multidiscrete")])
def test_a_run_acts_and_learns_the_same_on_both_paths(algorithm, action):
    def agent(fused):
        return small(algorithm, lambda: Strict(FLAT, action, "info"), fused=fused).learn(400).agent

    assert plain_view(agent(True).policy) is not None
    assert_same_weights(agent(True), agent(False), tolerance=1e-5)
