"""Acting with PyTorch replays recorded operators, which must be the same as calling the policy."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samedevice.accelerate import selection
from samedevice.accelerate.graphs import WARM_UP_CALLS, graphed_acting
from samedevice.accelerate.recording import record
from samedevice.nn.agent import act
from samedevice.nn.policy import ACTIVATIONS
from tests.support.envs import ACTIONS, OBSERVATIONS, VECTOR, Strict
from tests.support.training import assert_same_weights, collector_of, small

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


def calling_each_time(policy, inputs, estimates):
    results = {}
    return [lambda: results.update(act(policy, inputs, estimates))], results


@settings(max_examples=12)
@given(st.sampled_from(["PPO", "SAC"]), ENVS, OPTIONS)
def test_replaying_trains_the_same_agent_as_calling(algorithm, env, options):
    def agent():
        trainer = small(algorithm, partial(Strict, *env), fused=False, **options)
        for _ in range(2):  # the second acts on new weights and statistics
            trainer.step()
        return trainer.agent

    replayed = agent()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "record", calling_each_time)
        assert_same_weights(replayed, agent())


def test_a_round_trip_follows_its_inputs_and_weights_without_calling_again(device):
    class Scaling(torch.nn.Module):
        def forward(self, inputs, estimates):
            calls.append(None)
            scaled = torch.where(inputs["keep"], inputs["x"] * weight, -1.0)
            return {"y": scaled.flip(0).add_(1), "best": scaled.argmax(0, keepdim=True)}

    weight, calls, policy = torch.ones(2, device=device), [], Scaling()
    inputs, policy.device = {"x": np.zeros(2, np.float32), "keep": np.ones(2, bool)}, weight.device
    if device == "cpu":
        run = partial(selection._replay, torch.inference_mode(), *record(policy, inputs, False))
    else:
        inputs, run = graphed_acting(policy, inputs, False, partial(selection.fingerprint, policy))
    for x, keep, y, best in ([1, 2], [1, 1], [3, 2], 1), ([3, 4], [1, 0], [0, 31], 0):
        inputs["x"][:], inputs["keep"][:] = x, keep
        results = run()
        assert (results["y"].tolist(), results["best"].item()) == (y, best)
        weight *= 10
    assert len(calls) == (1 if device == "cpu" else WARM_UP_CALLS + 1)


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


@pytest.mark.sweep(3)
@pytest.mark.parametrize("mask", [None, "info"])
@pytest.mark.parametrize(
    ("algorithm", "action"), [("PPO", "mixed"), ("DQN", "discrete"), ("SAC", "box")]
)
def test_a_step_of_an_mlp_allocates_no_tensor(algorithm, action, mask):
    space = spaces.Dict(x=VECTOR, k=spaces.Discrete(3))
    trainer = small(algorithm, partial(Strict, space, action, mask), fused=False, norm_obs=True)
    trainer.step()
    with Allocations() as seen:
        collector_of(trainer)._builders[0]._run()
    assert seen.operators and seen.allocating == []
