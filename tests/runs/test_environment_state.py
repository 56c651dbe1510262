"""A resume restores what an environment keeps between episodes, or says that it could not."""

import enum
import itertools
import os
import random
import time
from collections import deque
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import samedevice as sd
from samedevice.envs.state.snapshots import Snapshots
from samedevice.envs.state.values import as_bytes, from_bytes
from tests.runs.test_resume import logs
from tests.support.envs import Strict
from tests.support.teams import Tug, Turns
from tests.support.tensor_envs import Cue
from tests.support.training import assert_same_weights, small
from tests.support.vector_envs import Counters

pytestmark = pytest.mark.filterwarnings("error::samedevice.SamedeviceWarning")


class Levels(gym.Env):
    """Each episode has five steps, and shows and pays what `next_level` gave at its reset."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.t = self.next_level(), 0
        return np.float32([self.level]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.level + self.t]), float(self.level * action), self.t == 5, False, {}


class Counting(Levels):
    """The count shows only after the resume, so no replay could notice its loss."""

    episodes = 0

    def next_level(self):
        self.episodes, self.began_at_time = self.episodes + 1, time.time()
        return self.episodes > 25


class Dice(Levels):
    def __init__(self):
        self.dice = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
        self.torchs = torch.Generator().manual_seed(0)

    def next_level(self):
        return sum(d.random() for d in self.dice) + torch.rand(1, generator=self.torchs).item()


class Phase(enum.Enum):
    EASY, HARD = 1, 2


@dataclass(slots=True)
class Task:
    file: str
    visits: np.ndarray


class Tasks(Levels):
    """Objects that are shared, shuffled and made later, and a view that is written through."""

    def __init__(self):
        self.tasks = [Task(f"maps/{n}.txt", np.zeros(2)) for n in range(3)]
        self.recent, self.phase, self.seen = deque(maxlen=3), Phase.EASY, {}
        self.task = self.tasks[0]
        self.visits = self.task.visits[1:]

    def next_level(self):
        self.visits += 1
        self.recent.append(Task(self.task.file, self.task.visits.copy()))
        self.np_random.shuffle(self.tasks)
        self.task, self.phase = self.tasks[0], Phase(3 - self.phase.value)
        self.visits = self.task.visits[1:]
        self.seen[self.task.file, 1] = self.seen.get((self.task.file, 1), 0) + 1
        return self.recent[0].visits[1] + self.phase.value + max(self.seen.values())


class Cycling(Levels):
    def __init__(self):
        self.levels = itertools.cycle([0] * 25 + [1] * 25)

    def next_level(self):
        return next(self.levels)


class Saving(Levels):
    """Its count lies where only its own methods can reach it."""

    def __init__(self):
        self.count = bytearray(1)

    def next_level(self):
        self.count[0] += 1
        return self.count[0]

    def state_dict(self):
        return {"count": self.count[0], "file": "a/b.txt"}

    def load_state_dict(self, state):
        assert state["file"] == "a/b.txt"
        self.count[0] = state["count"]


class OnTheClass(Levels):
    episodes = 0

    def next_level(self):
        OnTheClass.episodes += 1
        return 0


PLAYED = []


class InAGlobal(Levels):
    def next_level(self):
        PLAYED.append(1)
        return 0


class Bonus(gym.Wrapper):
    """An exploration bonus over a simulator that no snapshot can hold."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        return observation, reward + 1 / self.steps, *rest


class Dealing(Turns):
    games = 0

    def reset(self, seed=None, options=None):
        self.games += 1
        super().reset(seed=self.games)


class Pulling(Tug):
    games = 0

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        self.games += 1
        return observations, {name: self.games * pay for name, pay in rewards.items()}, *rest


class GlobalDice(Levels):
    def next_level(self):
        return np.random.rand()


def vector(kind, make, mode="NextStep"):
    return lambda: kind([make] * 2, autoreset_mode=AutoresetMode(mode))


def assert_resumes_exactly(folder, env, stops=(0, 32, 224), algorithm="PPO", **options):
    options = {"n_envs": None, "eval_every": 0, "steps": 352} | options
    with small(algorithm, env, out=folder / "whole", **options) as whole:
        whole.learn()
    trainer = small(algorithm, env, out=folder / "cut", **options)
    for stop in stops:
        while trainer.steps < stop:
            trainer.step()
        trainer.save()
        trainer.close()
        trainer = sd.resume(folder / "cut", env, trust_code=True)
    with trainer:
        assert_same_weights(trainer.learn().agent, whole.agent)
    assert logs(folder / "cut") == logs(folder / "whole")


@pytest.mark.parametrize("env", [Tasks, Counting, Dice, Saving, Dealing, Pulling])
@pytest.mark.sweep(2)
def test_what_is_kept_between_episodes_is_restored(tmp_path, env):
    assert_resumes_exactly(tmp_path, env, n_envs=2)


@pytest.mark.slow
@pytest.mark.sample
def test_also_in_workers(tmp_path):
    assert_resumes_exactly(tmp_path, Tasks, stops=[224], n_envs=2, workers=1)


class Mortal(Counting):
    def die_once(self, marker):
        if not marker.exists():
            marker.touch()
            os._exit(1)


@pytest.mark.slow
@pytest.mark.sample
def test_a_replaced_worker_gets_back_what_was_kept_at_the_last_checkpoint(tmp_path):
    with small("PPO", Mortal, workers=1, out=tmp_path / "run", eval_every=0) as trainer:
        assert trainer.learn(96).call_envs("episodes") == [10, 10]
        with pytest.warns(sd.SamedeviceWarning, match="is being replaced"):
            trainer.call_envs("die_once", tmp_path / "died")
        assert trainer.call_envs("episodes") == [10, 10]


@pytest.mark.slow
def test_also_around_a_physics_engine(tmp_path):
    pytest.importorskip("mujoco")
    wrappers = [Bonus, "RecordEpisodeStatistics"]
    assert_resumes_exactly(tmp_path, "Hopper-v5", n_envs=2, wrappers=wrappers)


class Holder(gym.vector.VectorEnv):
    """A native one, whose sub-environments are only attributes."""

    def __init__(self):
        self.inner = inner = SyncVectorEnv([Counting] * 2)
        self.num_envs, self.metadata = 2, {"autoreset_mode": "NextStep"}
        self.single_observation_space = inner.single_observation_space
        self.single_action_space = inner.single_action_space

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, actions):
        return self.inner.step(actions)


VECTORS = {
    "native": partial(gym.make_vec, "CartPole-v1", 2),
    "same-step": vector(SyncVectorEnv, Tasks, "SameStep"),
    "next-step": vector(SyncVectorEnv, Counting),
    "disabled": vector(SyncVectorEnv, Saving, "Disabled"),
    "global": vector(SyncVectorEnv, GlobalDice),
    "masked": vector(SyncVectorEnv, partial(Strict, "nested", "mixed", "method")),
    "async": vector(AsyncVectorEnv, Tasks),
    "async-same-step": vector(AsyncVectorEnv, Dice, "SameStep"),
    "undeclared": partial(Counters, (5, 7), declares=None),
    "wrapped": lambda: gym.wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("Pendulum-v1", 2, max_episode_steps=7)
    ),
    "holder": Holder,
    "subclass": vector(type("Own", (SyncVectorEnv,), {}), Tasks),
    "tensors": partial(Cue, 2, "cpu"),
}


@pytest.mark.parametrize("env", VECTORS)
@pytest.mark.sweep(6)
def test_a_vector_environment_resumes_exactly(tmp_path, env):
    assert_resumes_exactly(tmp_path, VECTORS[env], stops=(0, 20, 50, 80, 224), frame_stack=2)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["native", "next-step"])
def test_also_with_replay_memory_and_a_thread(tmp_path, env):
    options = {"memory": "gru", "threaded": True, "train_freq": 7, "steps": 900}
    assert_resumes_exactly(tmp_path, VECTORS[env], (100, 224), "DQN", **options)


def test_a_change_by_call_envs_is_restored(tmp_path):
    class Adjustable(Levels):
        chosen = 1

        def choose(self, level):
            self.chosen = level

        def next_level(self):
            return self.chosen

    trainer = small("PPO", Adjustable).learn(32)
    trainer.call_envs("choose", 7)
    resumed = sd.resume(trainer.save(tmp_path), Adjustable)
    assert resumed.call_envs("chosen") == [7, 7] and resumed.call_envs("level") == [1, 1]
    assert_same_weights(resumed.learn(96).agent, trainer.learn(96).agent)


@pytest.mark.parametrize(
    ("env", "name"),
    [(Cycling, "Cycling.levels"), (OnTheClass, "OnTheClass.episodes"), (InAGlobal, "PLAYED")],
)
def test_what_cannot_be_restored_is_named_although_the_replay_matches(tmp_path, env, name):
    small("PPO", env).learn(192).save(tmp_path)
    with pytest.warns(sd.SamedeviceWarning, match=f"may differ.*: {name}. .*state_dict"):
        sd.resume(tmp_path, env)


def test_a_vector_environment_with_hidden_state_begins_anew(tmp_path):
    class Hides(Counters):
        def __init__(self):
            super().__init__()
            self.engine = bytearray(1)

        def observe(self):
            self.engine[0] += 1
            return super().observe() + self.engine[0]

    small("PPO", Hides).learn(32).save(tmp_path)
    with pytest.warns(sd.SamedeviceWarning, match="2 of 2 environments could not replay"):
        assert sd.resume(tmp_path, Hides).call_envs("t")[0].tolist() == [0, 0]


def test_an_episode_that_is_not_replayed_still_keeps_the_count(tmp_path):
    small("PPO", Counting, env_replay_limit=0).learn(32).save(tmp_path)
    with pytest.warns(sd.SamedeviceWarning, match="longer than env_replay_limit"):
        assert sd.resume(tmp_path, Counting).call_envs("episodes") == [5, 5]  # in 4, at step 16


class Annealing(Levels):
    def __init__(self, noise=1.0):
        self.noise = noise

    def next_level(self):
        self.noise /= 2
        return 0


def test_old_attributes_do_not_undo_new_env_kwargs(tmp_path):
    small("PPO", Annealing).learn(320).save(tmp_path)
    with pytest.warns(sd.SamedeviceWarning, match="Annealing.noise"):
        resumed = sd.resume(tmp_path, Annealing, env_kwargs={"noise": 2.0**100})
    assert min(resumed.call_envs("noise")) > 1


def test_a_checkpoint_holds_no_constant_and_no_token(tmp_path):
    class Online(Counting):
        def __init__(self):
            self.settings, self.prices = {"key": "opensesame", "calls": 0}, np.ones(500_000)

        def next_level(self):
            self.settings["calls"] += 1
            self.header, self.password = "Bearer 1a2b3c4d5e", "swordfish"
            return super().next_level()

    resumed = sd.resume(small("PPO", Online).learn(32).save(tmp_path), Online)
    assert resumed.call_envs("settings") == [{"key": "opensesame", "calls": 4}] * 2
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("checkpoints/*/state*"))
    assert len(stored) < 100_000
    assert not any(text in stored for text in (b"opensesame", b"1a2b3c4d5e", b"swordfish"))


def test_a_hook_that_returns_no_plain_data_is_refused():
    class Careless(Saving):
        def state_dict(self):
            return {"file": iter(())}

    with pytest.raises(sd.SamedeviceError, match=r"Careless.state_dict\(\) has to return"):
        small("PPO", Careless)


@pytest.mark.parametrize(
    "planted",
    [
        "/etc/levels.txt",
        ["new", 1, ["list", None, "os:system"]],
        ["new", 1, ["object", "Popen"]],
        ["new", 1, ["array", "|O", [1], "AAAAAAAAAAA="]],
    ],
)
def test_a_planted_path_or_class_is_not_loaded(planted):
    env = Annealing()
    Snapshots([env], unaided=True).load(from_bytes(as_bytes({"Annealing.noise": planted})))
    assert env.noise == 1


def test_an_attribute_whose_class_has_no_module_is_passed_over():
    class Bound(type):
        """As SWIG's types are, in Box2D."""

        def __getattribute__(cls, name):
            if name == "__module__":
                raise AttributeError(name)
            return super().__getattribute__(name)

    def make():
        env = gym.Wrapper(Strict())
        env.unwrapped.world = Bound("World", (), {})()
        return env

    assert small("PPO", make).step()["steps"] == 32
