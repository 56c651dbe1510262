"""Everyday mistakes are answered with the remedy."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from tests.support.envs import Counter, Strict
from tests.support.teams import Crew
from tests.support.training import algorithm_of, assert_same_weights, next_batch, small


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: sd.PPO("MlpPolicy", "CartPole-v1", verbose=1), r"as in PPO\(env\)"),
        (lambda: sd.SAC("CnnPolicy", env="Pendulum-v1"), r"as in SAC\(env\)"),
        (lambda: sd.DQN(policy="MlpPolicy", env="CartPole-v1"), "no policy to name"),
        (lambda: sd.SAC("Pendulum-v1", action_noise=None), "use_sde=True"),
        (lambda: sd.TD3("Pendulum-v1", replay_buffer_class=None), "Here that is her"),
        (lambda: sd.PPO(SimpleNamespace(step_wait=None)), "SimpleNamespace is a vector env"),
        (lambda: sd.PPO("CartPole-v1", 3e-4), "options by name"),
        (lambda: small("PPO", Counter).learn(total_timesteps=9), r"learn\(100_000\)"),
        (lambda: small("PPO", Counter).learn(9, reset_num_timesteps=False), "trainer.steps"),
        (lambda: small("PPO", Counter).learn(9, callbacks=[]), "Did you mean callback"),
        (lambda: small("PPO", Counter).agent.act(Counter().reset()), "obs, info = env.reset"),
        (lambda: small("PPO", Counter).agent.act(([0], 1, False, False, {})), "reward, terminated"),
        (lambda: small("POCA", Crew).agent.act(Crew().reset()), "obs, info = env.reset"),
    ],
)
def test_a_call_in_another_librarys_manner(call, remedy):
    with pytest.raises(sd.SamedeviceError, match=remedy):
        call()


@pytest.mark.parametrize(
    ("owner", "name", "remedy"),
    [
        (lambda: small("PPO", Counter), "predict", r"trainer.agent.act\(obs\)"),
        (lambda: small("PPO", Counter).agent, "predict", r"agent.act\(obs\)"),
        (lambda: sd.SAC, "load", r"SAC has no load.*sd.load\(path\)"),
        (lambda: sd, "RecurrentPPO", "memory='lstm'"),
    ],
)
def test_a_name_from_another_library(owner, name, remedy):
    with pytest.raises(AttributeError, match=remedy):
        getattr(owner(), name)


def test_a_learn_with_nothing_to_do_says_so():
    trainer = small("PPO", Counter).learn(32)
    with pytest.warns(sd.SamedeviceWarning, match=r"nothing to do.*trainer.steps \+"):
        assert trainer.learn(32).steps == 32


def test_a_quoted_argument_whose_default_is_no_text_is_warned_of():
    with pytest.warns(sd.SamedeviceWarning, match="is_slippery is the text 'false'"):
        small("PPO", "FrozenLake-v1", env_kwargs={"is_slippery": "false", "map_name": "4x4"})


class Learned(gym.Wrapper):
    """Its rewards and observations come from a model."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        one = torch.ones(1, requires_grad=True)
        return torch.from_numpy(observation) * one, reward * one, *rest


def test_values_that_require_a_gradient_are_taken_as_numbers():
    trainers = [small("PPO", Strict, wrappers=own).learn(32) for own in ([], [Learned])]
    assert_same_weights(*(each.agent for each in trainers), tolerance=1e-6)


HUGE = 10**12


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("DQN", {"batch_size": HUGE}),
        ("SAC", {"sequence_length": HUGE, "memory": "gru"}),
        ("PPO", {"n_epochs": HUGE}),
        ("PPO", {"n_steps": HUGE}),
        ("PPO", {"memory_size": 10**7, "memory": "lstm"}),
        ("POCA", {"attention_size": 10**7}),
        ("PPO", {"discriminator_arch": [10**7] * 2, "imitation": "gail", "demos": "demos"}),
    ],
)
def test_an_option_too_large_for_memory_is_named(algorithm, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "demos" in options:
        sd.record("random", "demos", Counter, episodes=1)
    with pytest.raises(sd.SamedeviceError, match="GiB") as error:
        small(algorithm, Crew if algorithm == "POCA" else Counter, **options)
    assert error.value.option == next(iter(options))


def test_also_when_it_is_set_later():
    trainer = small("DQN", Counter)
    with pytest.raises(sd.SamedeviceError, match="batch_size"):
        trainer.set(batch_size=HUGE)
    assert trainer.options.batch_size == 16


@pytest.mark.parametrize(("index", "bootstraps"), [(2, False), (3, True)])
def test_rllibs_flag_for_all_agents_ends_the_episode(index, bootstraps):
    class Flagged(Crew):
        def step(self, actions):
            result = super().step(actions)
            self.agents = list(result[0])
            for flags in result[2:4]:
                flags.update(dict.fromkeys(flags, False))
            result[index]["__all__"] = self.t == 2
            return result

    trainer = small("POCA", Flagged)
    assert trainer.step()["mean_length"] == 2
    assert next_batch(trainer).truncated.any() == bootstraps


def test_a_space_nested_past_the_limit_is_refused():
    env = Counter()
    for _ in range(200):
        env.observation_space = spaces.Dict(inner=env.observation_space)
    with pytest.raises(sd.SamedeviceError, match="limit of 64 levels"):
        small("PPO", env, n_envs=1)


def test_a_discrete_action_has_the_dtype_of_its_space(tmp_path):
    space = spaces.Discrete(3)
    space.dtype = np.dtype(np.int32)  # which Gymnasium's constructor takes only since 1.2.1
    env = Counter(action_space=space)
    trainer = small("PPO", env, n_envs=1).learn(16)
    sd.evaluate(sd.load(trainer.save(tmp_path)), env, episodes=1)
    assert {action.dtype for action in env.received} == {np.dtype(np.int32)}
    assert sd.evaluate(trainer.agent, Counter(action_space=spaces.Discrete(3)), 1).mean_return == 3


def test_an_instance_without_its_registered_time_limit_stays_so(tmp_path):
    small("PPO", gym.make("Pendulum-v1", max_episode_steps=-1), n_envs=1).save(tmp_path)
    with pytest.warns(sd.SamedeviceWarning, match="cut at max_steps"):
        assert sd.evaluate(sd.load(tmp_path), episodes=1, max_steps=205).mean_length == 205


def test_indices_may_be_32_bits_as_under_numpy_1_on_windows(simulated, monkeypatch):
    arange = np.arange

    def narrow(*bounds, **options):
        values = arange(*bounds, **options)
        return values.astype(np.int32) if values.dtype == np.int64 and not options else values

    monkeypatch.setattr(np, "arange", narrow)
    for algorithm, options in ("PPO", {}), ("DQN", {"buffer_device": "device"}):
        trainer = small(algorithm, Strict, device="cuda", memory="gru", **options).learn(200)
        state = algorithm_of(trainer).state()
        algorithm_of(trainer).restore(state)
        assert trainer.step()["steps"] > 200
