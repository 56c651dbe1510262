"""Ways to name an environment, and environments that break the rules."""

import traceback
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import (
    FlattenObservation,
    FrameStackObservation,
    TimeLimit,
    TransformObservation,
)

import samedevice as sd
from samedevice.envs.spaces.observations import FEW_VALUES, REAL, ObservationCodec
from tests.support.envs import VECTOR, Counter, Faulty, Strict
from tests.support.training import STRICT, next_batch, small


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "gymnasium.envs:CartPole-v1",
        "gymnasium.envs.classic_control:CartPoleEnv",
        STRICT,
        CartPoleEnv,
        lambda: gym.make("CartPole-v1"),
        CartPoleEnv(),
    ],
    ids=range(7),
)
def test_every_way_to_name_an_environment(env):
    trainer = small("PPO", env, n_envs=None)
    assert trainer.step()["steps"] == 16 * (1 if isinstance(env, gym.Env) else 8)


@pytest.mark.parametrize(
    "wrapper",
    [
        partial(TimeLimit, max_episode_steps=2),
        {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 2}},
        {"TimeLimit": {"max_episode_steps": 2}},
    ],
)
def test_wrappers_and_arguments_apply_in_training_and_evaluation(wrapper):
    trainer = small("PPO", Counter, env_kwargs={"length": 9}, wrappers=[wrapper])
    assert trainer.step()["mean_length"] == 2
    assert sd.evaluate(trainer.agent, Counter, 1).mean_length == 2
    assert sd.evaluate(trainer.agent, episodes=1, wrappers=[]).mean_length == 9


@pytest.mark.parametrize("mask", ["observation", "info", "method"])
@pytest.mark.parametrize(
    "wrapper", [gym.Wrapper, FlattenObservation, partial(FrameStackObservation, stack_size=2)]
)
def test_masks_are_found_through_wrappers(mask, wrapper):
    trainer = small("PPO", Strict, env_kwargs={"mask": mask}, wrappers=[wrapper])
    assert not next_batch(trainer).observations["mask"].all()
    assert sd.evaluate(trainer.agent, episodes=5).mean_length > 1


def test_two_masks_are_both_obeyed():
    class Stricter(gym.Wrapper):
        def action_masks(self):
            only_first = np.zeros(4, bool)
            only_first[self.unwrapped.legal[0].argmax()] = True
            return only_first

    trainer = small("PPO", Strict, env_kwargs={"mask": "info"}, wrappers=[Stricter])
    assert (next_batch(trainer).observations["mask"].sum(-1) == 1).all()


def test_frames_stack_oldest_first_and_restart_with_the_episode():
    batch = next_batch(small("PPO", Counter, frame_stack=2, n_steps=4, n_envs=1))
    assert batch.observations["real"][:, 0, :, 0].tolist() == [
        [0, 0],
        [0, 1],
        [1, 2],
        [0, 0],
        [0, 1],
    ]
    assert batch.last_observations["real"][0, :, 0].tolist() == [2, 3]


def observing(value):
    return lambda obs, *rest: ({**obs, **value}, *rest)


def rewarding(value):
    return lambda obs, reward, *rest: (obs, value, *rest)


def masking(mask, over=False):
    return lambda obs, reward, *_: (obs, reward, over, False, {"action_mask": mask})


PARTS = spaces.Dict(
    speed=VECTOR, gear=spaces.Discrete(3), view=spaces.Box(0, 255, (2, 2, 1), np.uint8)
)


def spoiled(spoil):
    return lambda: Faulty(Strict(PARTS, mask="info"), spoil, at=1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (observing({"speed": np.float32([0, np.nan, 0])}), "observation['speed'] contains NaN"),
        (observing({"speed": [0, np.inf, 0]}), "observation['speed'] contains infinity"),
        (
            observing({"speed": 1.0}),
            "observation['speed'] has shape (), but its space has shape (3,)",
        ),
        (observing({"speed": None}), "observation['speed'] is None"),
        (observing({"gear": 3}), "observation['gear'] is 3, which is outside Discrete(3)"),
        (observing({"gear": -1}), "observation['gear'] is -1"),
        (observing({"view": np.full((2, 2, 1), 0.5)}), "observation['view'] holds 0.5"),
        (lambda obs, *rest: ({"gear": 1}, *rest), "observation['speed'] is missing"),
        (rewarding(float("nan")), "the reward contains NaN"),
        (rewarding(np.float32("-inf")), "the reward contains infinity"),
        (rewarding(np.ones(2)), "step() must return"),
        (lambda *result: result[:4], "step() must return"),
        (masking([1, 1]), "the action mask has 2 entries, but Discrete(4, start=3) needs 4"),
        (masking([0, 0, 0, 0]), "the action mask allows no action"),
        (masking([0, -np.inf, 0, 0]), "the action mask holds -inf"),
        (masking(None), "there is an action mask at some steps and none at others"),
    ],
)
def test_a_fault_is_named_with_its_environment_and_step(spoil, message):
    with pytest.raises(sd.SamedeviceError) as error:
        small("PPO", spoiled(spoil)).step()
    assert f"Strict (copy 0), at step 1 of episode 1: {message}" in str(error.value)


@pytest.mark.parametrize("mask", [[0, 0, 0, 0], [], None])
def test_an_empty_mask_on_the_last_observation_is_fine(mask):
    assert small("PPO", spoiled(masking(mask, over=True))).step()["episodes"] > 1


@pytest.mark.parametrize("n_envs", [1, FEW_VALUES + 1])
def test_leaving_a_boxs_bounds_is_warned_of_once(n_envs):
    with pytest.warns(sd.SamedeviceWarning, match="holds 101") as caught:
        small("PPO", partial(Counter, length=120), n_steps=110, n_envs=n_envs, n_epochs=1).step()
    assert len(caught) == 1


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (4, 4), (5, 4), (1, FEW_VALUES + 1)])
def test_every_value_is_held_to_its_own_bounds_however_many_there_are(rows, width):
    low = np.arange(width, dtype=np.float32)
    codec = ObservationCodec(spaces.Box(low, low + 0.5))
    for row, column in np.ndindex(rows, width):
        for change, fits in (0, True), (0.5, True), (-0.25, False), (0.75, False), (np.nan, False):
            values = np.tile(low, (rows, 1))
            values[row, column] += change
            assert codec.fits({REAL: values}) == fits


def declaring(**spaces_):
    env = Strict(PARTS)
    vars(env).update(spaces_)
    return env


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean CartPole-v1?"),
        ("no_such_module:Env", {}, "no module 'no_such_module'"),
        ("no_such_file.py:Env", {}, "there is no file"),
        (STRICT.rpartition(":")[0], {}, "envs.py:Name"),
        (Counter, {"env_kwargs": {"lenght": 2}}, "Did you mean length?"),
        ("Pendulum-v1", {"env_kwargs": {"gg": 2}}, "Did you mean g?"),
        (Counter(), {"n_envs": 2}, "an instance is one environment"),
        (Counter(), {"eval_every": 10}, "needs a further copy"),
        (lambda env=Counter(): env, {"n_envs": 2}, "the same environment every time"),  # noqa: B008
        (lambda: gym.make_vec("CartPole-v1", 3), {}, "has 3 copies"),
        (dict, {}, "expected a gymnasium.Env"),
        (declaring(action_space=spaces.Text(3)), {}, "action has the unsupported space Text"),
        (
            declaring(observation_space=spaces.Dict(a=spaces.Graph(VECTOR, None))),
            {},
            "observation['a'] has",
        ),
        (
            declaring(observation_space=spaces.Dict(speed=VECTOR)),
            {},
            "['gear'] is not in the space",
        ),
    ],
    ids=range(14),
)
def test_an_unusable_environment_is_refused_before_training(env, options, message):
    with pytest.raises(sd.SamedeviceError) as error:
        small("PPO", env, **{"n_envs": 1} | options)
    assert message in str(error.value)


def test_an_environments_own_exception_keeps_its_traceback_and_training_can_go_on():
    def explode(*_):
        raise ValueError("my own")

    trainer = small("PPO", spoiled(explode), n_envs=1)
    with pytest.raises(ValueError, match="my own") as error:
        trainer.step()
    assert type(error.value) is ValueError
    assert traceback.extract_tb(error.tb)[-1].name == "explode"
    assert trainer.step()["steps"] == 16


def masks_seen(env, **options):
    return next_batch(small("PPO", env, **options)).observations["mask"]


def test_a_nested_mask_is_found_under_a_wrapper_that_flattens_it():
    def nest(env):
        return TransformObservation(
            env, lambda obs: {"a": obs}, spaces.Dict(a=env.observation_space)
        )

    assert not masks_seen(lambda: FlattenObservation(nest(Strict(mask="observation")))).all()


def test_a_mask_in_info_tightens_one_in_the_observation():
    class Tighter(gym.Wrapper):
        def step(self, action):
            obs, *rest, _ = self.env.step(action)
            return obs, *rest, {"action_mask": np.arange(4) == obs["action_mask"].argmax()}

    batch = next_batch(small("PPO", lambda: Tighter(Strict(mask="observation"))))
    assert (batch.observations["mask"][~batch.starts].sum(-1) == 1).all()


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 9 - action


def test_a_wrapper_with_actions_of_its_own_decides_the_mask():
    class Masked(Reversed):
        def action_masks(self):
            return self.unwrapped.legal[0][::-1]

    assert not masks_seen(lambda: Masked(Strict(mask="info"))).all()


def test_doubtful_masks_are_warned_of():
    class Misnamed(Counter):
        def action_mask(self):
            return [1, 0]

    with pytest.warns(sd.SamedeviceWarning, match="'action_mask', which is not used"):
        small("PPO", Misnamed)


def test_an_old_reset_and_a_wrapper_without_its_arguments_are_explained():
    class Old(Counter):
        def reset(self):
            return 0

    with pytest.raises(sd.SamedeviceError, match="takes no seed"):
        small("PPO", Old)
    with pytest.raises(sd.SamedeviceError, match="max_episode_steps"):
        small("PPO", Counter, wrappers=["TimeLimit"])


def test_evaluating_in_the_training_instance_does_not_spoil_an_episode():
    trainer = small("PPO", Counter(length=10), n_envs=1)
    trainer.step()
    sd.evaluate(trainer.agent, episodes=1)
    assert trainer.step()["mean_length"] == 10


def test_an_unsupported_entry_comes_with_the_wrapper_that_leaves_it_out():
    space = spaces.Dict(seen=VECTOR, map=spaces.Graph(VECTOR, None))
    with pytest.raises(sd.SamedeviceError, match=r"filter_keys: \[seen]"):
        small("PPO", lambda: Strict(space))
    wrappers = [{"FilterObservation": {"filter_keys": ["seen"]}}]
    assert small("PPO", lambda: Strict(space), wrappers=wrappers).step()["steps"] == 32


def test_an_id_named_after_an_installed_package_gets_that_hint():
    with pytest.raises(sd.SamedeviceError, match="registers it, write tabnanny:Tabnanny-Maze-v0"):
        small("PPO", "Tabnanny-Maze-v0")
