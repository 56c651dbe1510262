"""Observations with no fixed shape: Sequence, Text and OneOf."""

import string
import zlib
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import samedevice as sd
from samedevice.cli.main import main
from tests.support.training import ROOT, small

SUSPECTS = f"{ROOT}/examples/envs/suspects.py:SuspectsEnv"
PLACE = spaces.Box(-1, 1, (2,))
ENTITY = spaces.Dict(place=PLACE, kind=spaces.Discrete(3, start=1))
EVERYTHING = spaces.Dict(
    me=PLACE,
    entities=spaces.Sequence(ENTITY),
    rows=spaces.Sequence(ENTITY, stack=True),
    code=spaces.Text(6),
    order=spaces.Text(12, min_length=0, charset="ab ,"),
    held=spaces.OneOf([spaces.Discrete(2), PLACE]),
)


class Sampled(gym.Env):
    def __init__(self, space=EVERYTHING, actions=None):
        self.observation_space, self.action_space = space, actions or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def draw(self):
        return sample(self.observation_space, self.np_random)

    def step(self, action):
        self.t += 1
        return self.draw(), float(np.sum(action)), False, self.t == 5, {}


def sample(space, rng):
    """Seeding these spaces themselves is slow."""
    match space:
        case spaces.Dict():
            return {key: sample(each, rng) for key, each in space.items()}
        case spaces.Sequence():
            items = [sample(space.feature_space, rng) for _ in range(rng.integers(5))]
            if not space.stack:
                return tuple(items)
            return {key: np.array([x[key] for x in items]) for key in space.feature_space}
        case spaces.OneOf():
            return (index := rng.integers(len(space))), sample(space[index], rng)
        case spaces.Text():
            length = rng.integers(space.min_length, space.max_length + 1)
            return "".join(rng.choice(sorted(space.character_set), length))
        case spaces.Discrete():
            return space.start + rng.integers(space.n)
    return rng.uniform(space.low, space.high).astype(np.float32)


class Mission(spaces.Space):
    """As MiniGrid's is: strings, in a space of its own."""

    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Mission)


class Orders(gym.Env):
    """The same words in another order ask for another action."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, orders=("red before blue", "blue before red")):
        self.observation_space, self.orders = space, orders

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(2)
        return self.orders[self.answer], {}

    def step(self, action):
        return self.orders[0], float(action == self.answer), True, False, {}


def observations(count=6):
    return [sample(EVERYTHING, np.random.default_rng(seed)) for seed in range(count)]


@pytest.fixture(scope="module")
def agent():
    return small("PPO", Sampled, learning_rate=0.01).learn(128).agent


def test_each_kind_is_packed_as_the_manual_says(agent):
    given = observations()[0] | {"order": "ab, b", "held": (1, np.float32([0.5, -1]))}
    given["entities"] = ({"place": np.float32([0.25, 0.5]), "kind": 3},)
    packed = agent.pack(given)
    assert packed["entities"][:2].tolist() == [[1, 0, 0, 1, 0.25, 0.5], [0] * 6]
    assert packed["held"].tolist() == [0, 1, 0, 0, 0.5, -1]
    hashes = [zlib.crc32(word) for word in (b"ab", b",", b"b")]
    assert packed["order"][:4].tolist() == [[h % 511 + 1, h // 511 % 511 + 1] for h in hashes] + [
        [0, 0]
    ]
    assert np.count_nonzero(packed["code"][:, 0]) == len(given["code"])


def test_the_order_of_items_and_the_room_for_them_change_nothing(agent):
    given = next(each for each in observations(20) if len(each["entities"]) > 2)
    expected = agent.probabilities(given)
    reordered = given | {"entities": given["entities"][::-1]}
    np.testing.assert_allclose(agent.probabilities(reordered), expected, atol=1e-6)
    assert not np.allclose(agent.probabilities(given | {"entities": ()}), expected)

    action, crowd = agent.act(given), given | {"entities": given["entities"] * 40}
    assert agent.act(crowd) == agent.probabilities(crowd).argmax()
    assert agent.act(given) == action
    np.testing.assert_allclose(agent.probabilities(given), expected, atol=1e-6)


def test_a_batch_is_a_list_or_a_vector_environments(agent):
    expected = [agent.act(each) for each in observations()]
    assert agent.act_batch(observations()).tolist() == expected
    batch = gym.vector.utils.concatenate(
        EVERYTHING, observations(), gym.vector.utils.create_empty_array(EVERYTHING, 6)
    )
    assert agent.act_batch(batch).tolist() == expected


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {}),
        ("DQN", {"frame_stack": 2}),
        ("SAC", {"critic_only": ["entities", "code"]}),
        ("PPO", {"memory": "lstm", "curiosity": "rnd"}),
        ("PQN", {"norm_obs": False, "max_items": 12}),
    ],
)
@pytest.mark.sweep(3)
def test_they_train_and_resume_exactly(tmp_path, device, algorithm, options):
    whole = small(algorithm, Sampled, device=device, steps=400, **options)
    whole.step()
    whole.save(tmp_path)
    resumed = sd.resume(tmp_path, Sampled)
    before = whole.agent.state_dict()
    whole.step(), resumed.step()
    ours, theirs = whole.agent.state_dict(), resumed.agent.state_dict()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert not any(torch.equal(ours[k], before[k]) for k in ours if k.endswith(".queries"))


@pytest.mark.parametrize("mode", [*gym.vector.AutoresetMode])
def test_a_vector_environment_of_them_trains_and_evaluates(mode):
    make = partial(gym.vector.SyncVectorEnv, [Sampled] * 3, autoreset_mode=mode)
    trainer = small("PPO", make, n_envs=None).learn(100)
    in_batch, alone = (sd.evaluate(trainer.agent, env, episodes=3) for env in (make, Sampled))
    assert in_batch.returns == alone.returns


@pytest.mark.slow
def test_workers_give_the_same_run():
    here, there = (small("PPO", Sampled, workers=n) for n in (0, 2))
    with there:
        assert here.step()["value_loss"] == there.step()["value_loss"]


def test_items_share_their_statistics_and_padding_has_no_part_in_them():
    space = spaces.Sequence(spaces.Box(1000, 3000, (1,)))
    weights = small("PPO", partial(Sampled, space)).learn(600).agent.state_dict()
    assert weights["normaliser.set0_shift"].tolist() == pytest.approx([0, 2000], rel=0.03)
    assert (1 / weights["normaliser.set0_scale"]).tolist() == pytest.approx([1, 577], rel=0.05)


def test_an_encoder_of_your_own_gets_the_padded_rows():
    class Counting(torch.nn.Module):
        def __init__(self, space):
            super().__init__()
            self.linear = torch.nn.Linear(space["entities"].shape[1], 4)

        def forward(self, observation):
            return self.linear(observation["entities"].sum(1))

    agent = small("PPO", Sampled, encoder=Counting).learn(64).agent
    given = next(each for each in observations() if each["entities"])
    assert agent.value(given) != agent.value(given | {"entities": ()})


@pytest.mark.parametrize("options", [{}, pytest.param({"frame_stack": 2}, marks=pytest.mark.slow)])
def test_an_exported_model_takes_any_number_of_items(tmp_path, options):
    trainer = small("PPO", partial(Sampled, actions=PLACE), learning_rate=0.01, **options)
    assert main(["export", str(trainer.learn(128).save(tmp_path))]) == 0
    session, agent = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), trainer.agent
    for given in observations(3):
        given["entities"] *= 20
        inputs = {"me": given["me"]} | agent.pack(given)
        frames = {k: np.stack([a, a]) if options else a for k, a in inputs.items()}
        (action,) = session.run(None, {name: array[None] for name, array in frames.items()})
        agent.reset()
        np.testing.assert_allclose(action[0], agent.act(given), atol=1e-5)


@pytest.mark.parametrize(
    ("space", "orders"),
    [
        (Mission(), ("red before blue", "blue before red")),
        (spaces.Text(16, charset=string.printable), ("go left", "go right")),
        (spaces.Text(2), ("ab", "ba")),
    ],
)
@pytest.mark.sweep(3)
def test_an_agent_learns_to_read(tmp_path, space, orders):
    env = partial(Orders, space, orders)
    sd.PPO(env, seed=0, n_steps=16, max_items=4, progress=False).learn(5000).save(tmp_path)
    assert [sd.load(tmp_path).act(each) for each in orders] == [0, 1]


def test_a_mission_is_recorded_and_cloned(tmp_path):
    env = partial(Orders, Mission())
    sd.record(lambda text, info: int(text.startswith("blue")), tmp_path, env)
    trainer = small("PPO", env, demos=tmp_path, imitation="bc", bc_steps=100, env_reward=0)
    assert sd.evaluate(trainer.learn(1).agent).mean_return == 1


@pytest.mark.slow
def test_attention_generalises_to_more_entities_than_it_trained_on():
    agent = sd.PPO(SUSPECTS, seed=0, max_items=8, progress=False).learn(30_000).agent
    assert (
        sd.evaluate(agent, episodes=300, env_kwargs={"fewest": 20, "most": 20}).mean_return > 0.85
    )


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("entities", ({"place": [0, 0], "kind": 4},), "not in its space"),
        ("entities", ({"place": [0, 0, 0], "kind": 1},), "not in its space"),
        ("entities", ({"place": [0, np.nan], "kind": 1},), "NaN"),
        ("held", (2, 0), "not in its space"),
        ("held", (-1, [0, 0]), "not in its space"),
        ("order", 3, "not in its space"),
    ],
)
def test_a_value_outside_its_space_is_named(agent, key, value, message):
    with pytest.raises(sd.SamedeviceError, match=rf"observation\['{key}'\].*{message}"):
        agent.act(observations()[0] | {key: value})


def test_what_does_not_fit_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(sd.SamedeviceError, match=r"room for 2.*max_items"):
        small("PPO", partial(Sampled, spaces.Sequence(PLACE)), max_items=2).learn(64)
    with pytest.raises(sd.SamedeviceError, match="Text inside a Sequence"):
        small("PPO", partial(Sampled, spaces.Sequence(spaces.Text(3))))
    with pytest.raises(sd.SamedeviceError, match="the limit is 65,536"):
        small("PPO", partial(Sampled, spaces.Sequence(spaces.Discrete(10**12))))
    with pytest.raises(sd.SamedeviceError, match="Minari cannot store"):
        sd.record("random", tmp_path, Sampled)
