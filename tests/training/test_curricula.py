"""Lessons and randomised parameters, in Gymnasium and PettingZoo environments."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import samedevice as sd
from samedevice.config import Options
from tests.support.teams import Turns
from tests.support.training import assert_same_weights, small


class Paid(gym.Env):
    """Three steps, the last of which pays `level`. `how` is the way in which that can be set."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, how="attribute"):
        self.how, self.pay = how, 0
        if how == "attribute":
            self.level = 0
        elif how == "method":
            self.set_level = partial(setattr, self, "pay")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.how in ("attribute", "options"):
            self.pay = self.level if self.how == "attribute" else options["level"]
        self.t = 0
        return np.float32([self.pay]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.pay]), float(self.pay * (self.t == 3)), self.t == 3, False, {}


LESSONS = [
    {"value": 1, "threshold": 0.5, "min_lesson_length": 15},
    {"value": {"uniform": [2, 3]}, "threshold": 0.6, "measure": "progress", "min_lesson_length": 0},
    {"value": 5},
]


def returns_of(trainer, steps):
    returns = []

    class Keep(sd.Callback):
        def on_episode(self, trainer, episode):
            returns.append(episode.total_reward)

    trainer.learn(steps, Keep())
    return returns


@pytest.mark.parametrize("how", ["attribute", "method", "options"])
def test_lessons_advance_by_reward_and_by_progress(how):
    trainer, lessons = small("PPO", partial(Paid, how), curriculum={"level": LESSONS}), []
    trainer.learn(320, lambda _, metrics: lessons.append(metrics["lesson/level"]))
    # An iteration has 32 steps, and ends 10 episodes.
    assert lessons == [0, 1, 1, 1, 1, 1, 2, 2, 2, 2]
    assert set(returns_of(trainer, 352)) == {5}


def test_evaluations_play_the_last_lesson(tmp_path):
    trainer = small("PPO", Paid, curriculum={"level": LESSONS}, eval_every=1)
    metrics = trainer.step()
    assert (metrics["mean_return"], metrics["eval_return"]) == (1, 5)
    assert sd.evaluate(sd.load(trainer.save(tmp_path / "run"), trust_code=True)).mean_return == 5


def test_samplers_draw_for_each_episode():
    def drawn(sampler):
        return np.array(
            returns_of(small("PPO", Paid, curriculum={"level": sampler}, n_steps=600), 1)
        )

    values = drawn({"gaussian": [1, 0.5]})
    assert len(set(values)) == 400 and (values.mean(), values.std()) == pytest.approx(
        (1, 0.5), abs=0.1
    )
    values = drawn({"multirangeuniform": [[0, 1], [5, 8]]})
    assert not ((values > 1) & (values < 5)).any() and (values > 1).mean() == pytest.approx(
        0.75, abs=0.08
    )


@pytest.mark.parametrize(
    ("before", "workers"), [(1, 0), (2, 0), (4, 0), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_a_resume_is_exact_within_a_lesson_and_at_its_end(before, workers, tmp_path):
    with small("PPO", Paid, curriculum={"level": LESSONS}, steps=320, workers=workers) as trainer:
        for _ in range(before):
            trainer.step()
        with sd.resume(trainer.save(tmp_path / "run"), Paid, workers=0) as resumed:
            assert returns_of(trainer, 320) == returns_of(resumed, 320)
            assert_same_weights(trainer.agent, resumed.agent)
    assert "lesson:" not in (tmp_path / "run/options.yaml").read_text()


def test_wrappers_vector_environments_and_games_get_their_parameters(device):
    trainer = small("PPO", "CartPole-v1", curriculum={"length": [0.25, 2]}, device=device).learn(96)
    assert 2 in trainer.call_envs("length")
    vector = gym.vector.SyncVectorEnv([Paid] * 2)
    assert returns_of(small("PPO", vector, curriculum={"level": 3}), 1)[0] == 3
    assert small("PPO", Turns, curriculum={"truncates": True}).call_envs("truncates") == [True] * 2


def test_a_parameter_that_nothing_reads_is_warned_of():
    with pytest.warns(match="'lenght' may have no effect.*Did you mean length"):
        small("PPO", "CartPole-v1", curriculum={"lenght": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curriculum": {"a": [{"value": 1}, {"value": 2}]}}, "lesson 1 of 2 has no threshold"),
        ({"curriculum": {"a": {"uniform": [2, 1]}}}, "interval begins above its end"),
        ({"curriculum": {"a": "hard"}}, "in a.value, expected a finite number"),
        ({"curriculum": {"a": [{"value": 1, "treshold": 1}]}}, "in a.treshold"),
        ({"curriculum": {"a": [1, 2]}, "lesson": {"a": 2}}, "a has no lesson 2"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(sd.SamedeviceError, match=message):
        Options.parse(options)
