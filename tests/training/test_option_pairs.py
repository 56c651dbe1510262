"""Any two options, in any kind of environment, give a run or a clear refusal."""

import random
import traceback
from functools import partial

import gymnasium as gym
import pytest

import samedevice as sd
from samedevice.config import BY_ALGORITHM
from tests.support import envs, goal_envs, teams, tensor_envs, vector_envs
from tests.support.training import SMALL, small

KINDS = {
    "discrete": envs.Strict,
    "continuous": partial(envs.Strict, "vector", "box"),
    "image": partial(envs.Strict, "image", "discrete"),
    "nested": partial(envs.Strict, "nested", "mixed"),
    "masked": partial(envs.Strict, "vector", "multidiscrete", "info"),
    "instance": lambda: gym.make("Pendulum-v1", max_episode_steps=9),
    "goals": goal_envs.Trail,
    "continuous goals": partial(goal_envs.Trail, continuous=True),
    "team": teams.Crew,
    "two teams": teams.Tug,
    "turns": teams.Turns,
    "vector": vector_envs.strict_batch,
    "tensors": tensor_envs.Clocks,
    "isaac": tensor_envs.IsaacLike,
}
MASKED = "masked", "turns"
DEMOS = "stands for a recording of random play"
OPTIONS = [
    *({"fused": False}, {"threaded": True}, {"n_envs": 1}, {"frame_stack": 3}),
    *({"frame_stack": 2, "stack_padding": "zero"}, {"use_masking": False}, {"norm_obs": False}),
    *({"norm_reward": False}, {"net_arch": []}, {"layer_norm": True}, {"memory": "lstm"}),
    *({"memory": "gru", "critic_memory": True}, {"gamma": 1.0}, {"optimizer": "rmsprop"}),
    *({"self_play": True}, {"curiosity": "rnd+icm"}, {"env_replay": "off"}, {"use_sde": True}),
    *({"eval_every": 32, "eval_episodes": 2}, {"stop_at_return": 1e9}, {"batch_size": 1}),
    *({"demos": DEMOS, "imitation": "gail", "use_vail": True}, {"critic_only": ["m"]}),
    *({"demos": DEMOS, "imitation": "bc", "bc_steps": 3}, {"features_extractor": "flatten"}),
    *({"target_kl": 1e-6}, {"kl_coef": 0.2, "clip_range_vf": 0.1}, {"prioritized_replay": True}),
    *({"her": True}, {"n_steps": 3}, {"buffer_device": "device"}, {"buffer_size": 70}),
    *({"train_freq": (1, "episode")}, {"noise_type": "ornstein-uhlenbeck"}),
    *(
        {"exploration_repeat": 0.5},
        {"grid_channels": 4},
        {"noise_correlation": 0.5},
        {"curriculum": {"g": [9, 10]}},
    ),
]


def live(algorithm, kind, options, folder):
    """A run's whole life. Once it has begun to learn, no refusal is expected either."""
    env = KINDS[kind]() if kind == "instance" else KINDS[kind]
    is_batched = kind in ("instance", "vector", "tensors", "isaac")
    try:
        if "demos" in options:
            sd.record("random", folder / "demos", env, episodes=3)
            options = options | {"demos": folder / "demos"}
        options = ({"n_envs": None} if is_batched else {}) | options
        trainer = small(algorithm, env, out=folder / "run", **options)
    except sd.SamedeviceError:
        return False
    with trainer:
        trainer.learn(64)
    sd.evaluate(sd.load(folder / "run"), env, episodes=1)
    with sd.resume(folder / "run", env) as resumed:
        assert resumed.learn(trainer.steps + 1).steps > trainer.steps
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "index",
    [pytest.param(n, marks=[pytest.mark.sample] * (n == 10)) for n in range(1, len(OPTIONS))],
    ids=lambda n: ",".join(OPTIONS[n]),
)
def test_a_pair_of_options_runs_or_is_refused(index, tmp_path_factory):
    rng, failures, ran = random.Random(index), [], 0
    for other in OPTIONS[:index]:
        options = other | OPTIONS[index]
        having = [k for k in SMALL if options.keys() <= {*BY_ALGORITHM[k.lower()].model_fields}]
        # An environment with masks fails on the illegal actions that this option allows.
        kinds = [kind for kind in KINDS if kind not in MASKED or "use_masking" not in options]
        cases = [(algorithm, kind) for algorithm in having for kind in kinds]
        for algorithm, kind in rng.sample(cases, len(cases)):  # until one is not refused
            try:
                if live(algorithm, kind, options, tmp_path_factory.mktemp("pair")):
                    ran += 1
                    break
            except Exception:
                failures.append(f"{algorithm} in {kind}, {options}\n{traceback.format_exc(-4)}")
                break
    assert not failures, "\n".join(failures)
    assert ran
