"""Acting with PyTorch replays recorded operators, which must be the same as calling the policy."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samedevice.nn.layers import ACTIVATIONS
from samedevice.placement import RoundTrip
from samedevice.training import actor
from tests.support.envs import ACTIONS, OBSERVATIONS, VECTOR, Strict
from tests.support.training import assert_same_weights, small

OPTIONS = st.fixed_dictionaries(
    {
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "memory": st.sampled_from([None, "lstm", "gru"]),
        "norm_obs": st.booleans(),
        "frame_stack": st.integers(1, 2),
        "n_envs": st.integers(1, 2),
    }
)
ENVS = st.tuples(*map(st.sampled_from, [list(OBSERVATIONS), list(ACTIONS), [None, "info"]]))


def calling_each_time(*arguments, is_fixed):
    return RoundTrip(*arguments, is_fixed=False)


@given(st.sampled_from(["PPO", "SAC"]), ENVS, OPTIONS)
def test_replaying_trains_the_same_agent_as_calling(algorithm, env, options):
    def agent():
        trainer = small(algorithm, partial(Strict, *env), fused=False, **options)
        for _ in range(2):  # the second acts on new weights and statistics
            trainer.step()
        return trainer.agent

    replayed = agent()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(actor, "RoundTrip", calling_each_time)
        assert_same_weights(replayed, agent())


def test_a_round_trip_follows_its_inputs_and_weights_without_calling_again(device):
    weight, calls = torch.ones(2, device=device), []

    def function(inputs):
        calls.append(None)
        scaled = torch.where(inputs["keep"], inputs["x"] * weight, -1.0)
        return {"y": scaled.flip(0).add_(1), "best": scaled.argmax(0, keepdim=True)}

    example = {"x": np.zeros(2, np.float32), "keep": np.ones(2, bool)}
    trip = RoundTrip(function, example, torch.device(device), is_fixed=True)
    for x, keep, y, best in ([1, 2], [1, 1], [3, 2], 1), ([3, 4], [1, 0], [0, 31], 0):
        trip.inputs["x"][:], trip.inputs["keep"][:] = x, keep
        results = trip()
        assert (results["y"].tolist(), results["best"].item()) == (y, best)
        weight *= 10
    assert len(calls) == 1


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.allocating = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def memory(tree):
            return {t.untyped_storage().data_ptr() for t in tree_leaves(tree) if torch.is_tensor(t)}

        before, result = memory((args, kwargs)), func(*args, **kwargs or {})
        self.operators += 1
        if memory(result) - before:
            self.allocating.append(func)
        return result


@pytest.mark.parametrize("mask", [None, "info"])
@pytest.mark.parametrize(
    ("algorithm", "action"), [("PPO", "mixed"), ("DQN", "discrete"), ("SAC", "box")]
)
def test_a_step_of_an_mlp_allocates_no_tensor(algorithm, action, mask):
    space = spaces.Dict(x=VECTOR, k=spaces.Discrete(3))
    trainer = small(algorithm, partial(Strict, space, action, mask), fused=False, norm_obs=True)
    trainer.step()
    with Allocations() as seen:
        trainer._engine.collector._lanes[0].act(0)
    assert seen.operators and seen.allocating == []
