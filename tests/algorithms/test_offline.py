"""Learning from datasets: IQL, cloning, and replay_from."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from samedevice.cli.main import main
from samedevice.nn.distributions import weighted_mean
from samedevice.placement import fetch
from tests.support.envs import Strict
from tests.support.training import ROOT, algorithm_of, assert_same_weights, small

QUICK = {"seed": 0, "progress": False, "net_arch": [32], "batch_size": 64, "device": "cpu"}


class Ladder(gym.Env):
    """Only four steps up in a row pay, which one random episode in 16 takes."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return 0, {}

    def step(self, action):
        self.rung += action
        return self.rung, float(self.rung == 4), not action or self.rung == 4, False, {}


class Numbered(gym.Env):
    """A step shows its episode and its time, and earns 10 × the one plus the other.

    Even episodes terminate after 3 steps, and odd ones are truncated after 4.
    """

    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = 50 if seed is None else seed % 50, 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        reward, self.t = 10.0 * self.episode + self.t, self.t + 1
        ends = self.t == 3 and self.episode % 2 == 0, self.t == 4
        return np.float32([self.episode, self.t]), reward, *ends, {}


def recorded(factory, name, *arguments, **keywords):
    sd.record(arguments[0], folder := factory.mktemp(name), *arguments[1:], **keywords)
    return folder


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    rng = np.random.default_rng(0)
    return recorded(tmp_path_factory, "ladder", lambda *_: int(rng.random() < 0.45), Ladder, 200)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return recorded(tmp_path_factory, "numbered", lambda x, _: x[1:] / 2, Numbered, 5)


def test_iql_finds_the_way_that_few_episodes_took_and_cloning_does_not(ladder):
    returns = [
        sd.evaluate(kind(ladder, **QUICK, **own).learn(1500).agent, Ladder, 1).mean_return
        for kind, own in ((sd.IQL, {"expectile": 0.9, "beta": 10, "tau": 0.1}), (sd.BC, {}))
    ]
    assert returns == [1, 0]


def test_cloning_learns_the_datas_actions_and_their_shares(ladder, numbered):
    agent = sd.BC(ladder, **QUICK).learn(1000).agent
    assert agent.probabilities(0)[1] == pytest.approx(0.45, abs=0.08)
    agent = sd.BC(numbered, **QUICK, learning_rate="lin_1e-2").learn(600).agent
    assert [agent.act(np.float32([1, t]))[0] for t in range(4)] == pytest.approx(
        [0, 0.5, 1, 1.5], abs=0.1
    )


def test_iqls_loss_is_the_papers(numbered):
    trainer = sd.IQL(numbered, **QUICK, expectile=0.8, beta=20, fused=False).learn(200)
    iql, policy = algorithm_of(trainer), trainer.agent.policy
    (batch,) = fetch([iql.request(iql.replay.sample(iql.options, iql.rng))], iql.device)
    hyper = {"trains_actor": True, "expectile": 0.8, "beta": 20.0}
    iql.add_targets(batch, hyper)

    now, after = (policy.features(batch[part]).value for part in ("now", "next"))
    actions, v = batch["now"]["controls"], policy.critic(now)[:, 0]
    targets = batch["rewards"] + batch["discounts"] * policy.critic(after)[:, 0]
    q_losses = [(q[:, 0] - targets).square().mean() for q in iql.critics(now, actions)]
    gaps = torch.minimum(*iql.target_critics(now, actions))[:, 0] - v
    v_loss = (torch.where(gaps > 0, 0.8, 0.2) * gaps.square()).mean()
    gaussian = torch.distributions.Normal(policy.actor(now), policy.head.log_std.exp())
    cloning = -(20 * gaps).exp().clamp(max=100) * gaussian.log_prob(actions)[:, 0]
    expected = sum(q_losses) / 2 + v_loss + weighted_mean(cloning, None)
    assert gaps.min() < 0 < gaps.max()
    torch.testing.assert_close(iql.loss(batch, hyper)[0], expected)


@pytest.mark.parametrize("n_envs", [1, 4, 20])
@pytest.mark.parametrize("frame_stack", [1, 2])
def test_replay_holds_each_step_with_what_it_led_to(numbered, n_envs, frame_stack):
    options = {"n_envs": n_envs, "frame_stack": frame_stack, "train_freq": 1, "batch_size": 512}
    trainer = small("SAC", Numbered, replay_from=numbered, norm_reward=False, **options)
    sac = algorithm_of(trainer)
    (batch,) = fetch([sac.request(sac.replay.sample(sac.options, sac.rng))], sac.device)
    now, after = (batch[k]["real"].reshape(512, frame_stack, 2).numpy() for k in ("now", "next"))
    (episode, t), goes_on = now[:, -1].T, batch["discounts"].numpy() > 0
    assert {*zip(episode, t, strict=True)} == {(e, s) for e in range(5) for s in range(3 + e % 2)}
    assert batch["rewards"].tolist() == (10 * episode + t).tolist()
    assert batch["now"]["controls"][:, 0].tolist() == (t / 4).tolist()
    assert (goes_on == ((t < 2) | (episode % 2 == 1))).all()
    assert (after[goes_on, -1] == now[goes_on, -1] + (0, 1)).all()
    assert (now[:, 0, 1] == (t - (frame_stack - 1)).clip(0)).all()


def test_a_filled_buffer_takes_the_warm_ups_place(ladder):
    trainer = sd.DQN(Ladder, replay_from=ladder, gradient_steps=20, **QUICK)
    assert trainer.options.learning_starts == 0 and "value_loss" in trainer.step()


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("TD3", {"memory": "lstm"}),
        ("CrossQ", {"prioritized_replay": True}),
        ("TQC", {"buffer_device": "device"}),
    ],
)
@pytest.mark.sweep(3)
def test_any_off_policy_run_starts_from_a_dataset(numbered, device, algorithm, options):
    trainer = small(algorithm, Numbered, replay_from=numbered, device=device, **options)
    assert algorithm_of(trainer).replay.is_step.sum() >= 17
    assert trainer.step()["value_loss"] > 0


def test_a_buffer_of_tensors_is_filled_too(tmp_path, device):
    steps = sd.record("random", tmp_path, "Pendulum-v1", 1).mean_length
    swarm = f"{ROOT}/examples/envs/swarm.py:SwarmEnv"
    options = {"env_kwargs": {"num_envs": 4, "device": device}, "buffer_size": 2000}
    trainer = small("SAC", swarm, replay_from=tmp_path, device=device, n_envs=None, **options)
    assert algorithm_of(trainer).replay.is_step.sum().item() == steps
    assert trainer.step()["value_loss"] > 0


def test_hindsight_relabels_a_dataset(tmp_path):
    bits = {"env_kwargs": {"bits": 3}}
    env = f"{ROOT}/examples/envs/bit_flipping.py:BitFlippingEnv"
    sd.record("random", tmp_path, env, **bits)
    dqn = algorithm_of(small("DQN", env, replay_from=tmp_path, her=True, batch_size=256, **bits))
    assert dqn.replay.sample(dqn.options, dqn.rng).relabelled.mean() > 0.5


@pytest.mark.parametrize("algorithm", ["IQL", "BC"])
@pytest.mark.parametrize("options", [{}, {"memory": "gru", "frame_stack": 2}])
@pytest.mark.sweep(3)
def test_a_run_needs_neither_environment_nor_dataset_to_resume(
    tmp_path, device, algorithm, options
):
    sd.record("random", tmp_path / "data", Strict, 4)
    given = QUICK | options | {"device": device, "batch_size": 16, "steps": 400}
    whole = getattr(sd, algorithm)(tmp_path / "data", **given)
    whole.step(), whole.save(tmp_path / "run"), whole.step()
    shutil.rmtree(tmp_path / "data")
    assert_same_weights(sd.resume(tmp_path / "run").learn().agent, whole.agent)
    # Strict raises on an action that its mask forbids.
    assert len(sd.evaluate(sd.load(tmp_path / "run", device), Strict, 2).returns) == 2
    assert sd.diagnose(whole) == []


def test_the_command_line_evaluates_in_eval_env(tmp_path, capsys):
    sd.record("random", data := tmp_path / "data", "CartPole-v1", 3)
    train = ["train", "iql", str(data), "--steps=200", "--net-arch=8", "--out"]
    assert main([*train, f"{tmp_path}/a", "--eval-env=CartPole-v1"]) == 0
    assert main(["eval", f"{tmp_path}/a/best", "--episodes=1"]) == 0
    assert main([*train, f"{tmp_path}/b"]) == 0
    assert main(["eval", f"{tmp_path}/b"]) == 2
    assert "has no environment of its own" in capsys.readouterr().err


@pytest.mark.slow
def test_a_search_tunes_it(tmp_path, ladder, local_ray):
    options = {"steps": 400, "population": 2, "rounds": 2, "eval_env": Ladder, "net_arch": [8]}
    found = sd.tune("iql", ladder, space={"beta": "1:10"}, out=tmp_path, **options)
    assert sd.load(found.best).act(0) in (0, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: sd.IQL(Ladder), "dataset's folder or id"),
        (lambda data: sd.IQL("CartPole-v1"), "does not exist"),
        (lambda data: sd.IQL(data, workers=2), "workers has no effect"),
        (lambda data: sd.BC(data, gamma=0.5), "gamma has no effect"),
        (lambda data: sd.IQL(data, eval_every=100), "only a dataset"),
        (lambda data: sd.IQL(data, eval_env="CartPole-v1"), "does not suit"),
        (lambda data: sd.DQN("CartPole-v1", replay_from=data), "another task"),
        (lambda data: sd.DQN(Ladder, replay_from=data, buffer_size=99), "dataset needs"),
    ],
)
def test_a_mistake_is_named_before_any_work(ladder, make, message):
    with pytest.raises(sd.SamedeviceError, match=message):
        make(ladder)
