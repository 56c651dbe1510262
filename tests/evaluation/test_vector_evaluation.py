"""Evaluating in vector environments, and in an `eval_env`."""

import json
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import samedevice as sd
from samedevice.cli.main import main
from samedevice.config.files import own_options, read_document
from samedevice.report.scores import random_return
from samedevice.runs.folder import RunFolder
from tests.support.envs import IMAGE, VECTOR, Counter, Strict
from tests.support.training import ALGORITHMS, ROOT, assert_same_weights, small
from tests.support.vector_envs import Counters, Only, strict_batch

COUNTERS = f"{ROOT}/tests/support/vector_envs.py:Counters"
COUNTER = f"{ROOT / 'tests/support/envs.py'}:Counter"

pytestmark = pytest.mark.filterwarnings("error::samedevice.SamedeviceWarning")


class Repeating(gym.Wrapper):
    """Plays one episode again and again, so that only what an agent carries over can differ."""

    def reset(self, *, seed=None, options=None):
        self.first = self.first if seed is None else seed
        return self.env.reset(seed=self.first)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("algorithm", "spaces", "options"),
    [
        ("PPO", ("nested", "mixed", "observation"), {"frame_stack": 3}),
        ("SAC", ("vector", "box", None), {"memory": "lstm"}),
        ("DQN", ("image", "discrete", "method"), {"memory": "gru", "frame_stack": 2}),
    ],
)
@pytest.mark.sweep(2)
def test_a_batch_plays_as_single_environments_do(device, mode, algorithm, spaces, options):
    def make():
        return Repeating(Strict(*spaces))

    agent = small(algorithm, make, device=device, **options).agent
    expected = sd.evaluate(agent, episodes=3, seed=4)
    got = sd.evaluate(agent, gym.vector.SyncVectorEnv([make] * 3, autoreset_mode=mode), 8, 4)
    assert got.returns == pytest.approx((expected.returns * 3)[:8], abs=1e-4)


def test_actions_are_matched_by_key():
    parts = [("a", spaces.Box(-1, 1, (1,))), ("b", spaces.Box(5, 9, (2,)))]
    agent = small("SAC", partial(Strict, action=spaces.Dict(parts))).agent
    reordered = partial(Strict, action=spaces.Dict(parts[::-1]))
    got = sd.evaluate(agent, gym.vector.SyncVectorEnv([reordered] * 2), 2)
    assert got.returns == pytest.approx(sd.evaluate(agent, reordered(), 2).returns, abs=1e-4)


@pytest.mark.parametrize("options", [{"frame_stack": 2}, {"memory": "gru"}])
def test_a_batch_may_lack_what_only_the_critic_sees(options):
    seen = {"b": VECTOR, "d": IMAGE}
    whole = partial(Strict, spaces.Dict(seen | {"a": VECTOR, "c": IMAGE}), "box")
    agent = small("PPO", whole, critic_only=["a", "c"], **options).agent
    for make in whole, lambda: gym.wrappers.FilterObservation(whole(), [*seen]):
        got = sd.evaluate(agent, gym.vector.SyncVectorEnv([make] * 2), 2)
        assert got.returns == pytest.approx(sd.evaluate(agent, whole(), 2).returns, abs=1e-4)


def test_short_episodes_are_not_favoured():
    agent = small("PPO", Counters).agent
    assert sd.evaluate(agent, Counters((1, 30)), 5).returns == [1, 30, 1, 30, 1]
    assert sd.evaluate(agent, Counters((30, 20, 1, 1)), 2).returns == [30, 20]


def test_endless_episodes_are_cut_while_others_go_on():
    with pytest.warns(sd.SamedeviceWarning, match="3 of 6 episodes were cut"):
        result = sd.evaluate(small("PPO", Counters).agent, Counters((-1, 4)), 6, max_steps=9)
    assert result.returns == [9, 4] * 3


@pytest.mark.parametrize("deterministic", [True, False])
def test_a_seed_decides_an_evaluation(deterministic):
    agent, env = small("PPO", Strict).agent, strict_batch()
    play = partial(sd.evaluate, agent, env, 7, deterministic=deterministic)
    assert play(seed=1) == play(seed=1) != play(seed=2)
    assert (play(seed=1) == sd.evaluate(agent, env, 7, 1)) == deterministic


@pytest.mark.sweep(3)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_factory_gives_evaluations_and_a_best_agent(algorithm, device, tmp_path):
    env, scores = partial(strict_batch, count=2, mask="info"), []
    trainer = small(algorithm, env, out=tmp_path, eval_every=50, device=device)
    trainer.learn(150, lambda _, metrics: scores.append(metrics.get("eval_return", -np.inf)))
    best = sd.load(tmp_path / "best", device, trust_code=True)
    assert sd.evaluate(best, episodes=5).mean_return == max(scores)
    unevaluated = small(algorithm, env, device=device).learn(150)
    assert_same_weights(trainer.agent, unevaluated.agent, 1e-6)


@pytest.mark.parametrize(
    ("eval_env", "expected"),
    [(Counter(7), 7), (partial(Counter, 6), 6), (Counters((4, 4)), 4), (COUNTERS, 2.4)],
)
@pytest.mark.parametrize("env", [Counters(), Only, Counter], ids=["instance", "only", "single"])
def test_eval_env_takes_what_env_takes(env, eval_env, expected):
    assert small("PPO", env, eval_env=eval_env, steps=1).step()["eval_return"] == expected


def test_eval_env_gets_the_trainings_arguments_only_under_its_name():
    def score(eval_env):
        options = {"env_kwargs": {"lengths": (5, 5), "pay": 2.0}, "eval_every": 1}
        return small("PPO", Counters, eval_env=eval_env, **options).step()["eval_return"]

    assert (score(COUNTERS), score(partial(Counters, pay=3.0)), score(Counter)) == (10, 15, 3)


def test_a_large_batch_is_by_default_evaluated_less_often(tmp_path):
    many = partial(Counters, lengths=(2,) * 100)

    def interval(env, **options):
        trainer = small("PPO", env, n_envs=None, steps=60_000, out=tmp_path, **options)
        return trainer._run.evaluation.interval

    assert interval(many) == interval(Counter, eval_env=many) == 50_000
    assert interval(Counters) == interval(many, eval_env=Counter) == 6_000


def test_a_wrong_eval_env_is_refused_before_training():
    env = Counters()
    for training, eval_env, message in [
        (Counter, "CartPole-v1", "does not suit this agent"),
        (Counter, partial(gym.make_vec, "CartPole-v1", 2), "does not suit this agent"),
        (partial(Strict, mask="info"), strict_batch, "lacks the action masks"),
        (Counter, "CartPol-v1", "Did you mean CartPole-v1"),
        (env, gym.vector.VectorWrapper(env), "the very Counters that is training"),
    ]:
        with pytest.raises(sd.SamedeviceError, match=message):
            small("PPO", training, eval_env=eval_env)


@pytest.mark.parametrize(("env", "why"), [(Counters(), "an instance"), (Only, "made twice")])
def test_with_nothing_to_evaluate_in_the_run_says_so(env, why, tmp_path):
    with pytest.raises(sd.SamedeviceError, match=f"{why}.*eval_env="):
        small("PPO", env, eval_every=10)
    with pytest.warns(sd.SamedeviceWarning, match=f"no best agent.*{why}.*eval_env="):
        small("PPO", env, out=tmp_path / "a").learn(40)
    assert not (tmp_path / "a/best").exists()
    small("PPO", env, out=tmp_path / "b", eval_every=0).learn(40)


def test_a_factory_of_one_instance_still_trains(tmp_path):
    env = Counters()
    with pytest.warns(sd.SamedeviceWarning, match="no best agent.*the very Counters"):
        small("PPO", lambda: env, out=tmp_path).learn(40)
    assert len(env.seeds) == 1 and not env.closed


def test_a_singleton_is_not_made_again_for_evaluate():
    agent = small("PPO", Only).agent
    with pytest.raises(sd.SamedeviceError, match="cannot be made twice"):
        sd.evaluate(agent)
    assert sd.evaluate(agent, Counter, 1).returns == [3]


def test_an_evaluation_leaves_the_global_generators_alone():
    class Seeding(Counters):
        def reset(self, *, seed=None, options=None):
            for seed_with in (random.seed, np.random.seed, torch.manual_seed):
                seed_with(seed)
            return super().reset(seed=seed)

    def draws(**options):
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(5)
        if options:
            small("PPO", Seeding, **options).learn(64)
        return random.random(), np.random.random(), torch.rand(1).item()

    assert draws(eval_every=1) == draws(eval_every=1, eval_env=Seeding) == draws()


def test_the_command_line_trains_evaluates_and_resumes(tmp_path, capsys):
    def returns(*words):
        capsys.readouterr()
        assert main(["eval", *words, "--episodes", "3", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["returns"]

    out, kwargs = str(tmp_path), ["--env-kwargs", "resets=same", "declares=null", "cuts=false"]
    train = ["train", "ppo", COUNTERS, *kwargs, "--steps", "64", "--n-steps", "16", "--out", out]
    assert main([*train, "--autoreset", "same_step", "--eval-env", COUNTER]) == 0
    assert RunFolder(tmp_path / "best").newest().manifest.eval_return == 3
    assert own_options(read_document(tmp_path / "options.yaml")).options["eval_env"] == COUNTER
    assert returns(f"{out}/best", "--trust-code") == [2, 3, 2]  # with the run's autoreset
    other = ["--trust-code", "--env-kwargs", "resets=next"]
    assert returns(out, *other, "--autoreset", "next_step") == [2, 3, 2]
    assert returns(out, *other, "declares=next_step") == [2, 3, 2]
    assert main(["resume", out, "--steps", "128", "--trust-code"]) == 0
    assert RunFolder(tmp_path / "best").newest().manifest.steps == 128


def test_a_stored_eval_env_is_code_that_needs_trust(tmp_path):
    marker, file, run = tmp_path / "ran", tmp_path / "theirs.py", tmp_path / "run"
    file.write_text(
        "import gymnasium as gym\n"
        f"def make():\n    open({str(marker)!r}, 'w').close()\n    return gym.make('CartPole-v1')\n"
    )
    with small("PPO", "CartPole-v1", eval_env=f"{file}:make", out=run).learn(32) as trainer:
        assert trainer._run.needs_trust()
    marker.unlink()
    sd.evaluate(sd.load(run), episodes=1)
    sd.resume(run, eval_every=0).learn(64).close()  # which has to keep the record
    with pytest.raises(sd.SamedeviceError, match=r"theirs\.py:make.*--trust-code.*--eval-env"):
        sd.resume(run, eval_every=32)
    sd.resume(run, eval_every=32, eval_env="CartPole-v1").close()
    assert not marker.exists()
    assert "eval_return" in sd.resume(run, eval_every=32, trust_code=True).step()
    assert marker.exists()


def test_an_eval_env_without_a_name_has_to_be_given_again(tmp_path):
    small("PPO", Counter, eval_env=Counter(9), out=tmp_path).learn(32).close()
    with pytest.raises(sd.SamedeviceError, match="could not store its eval_env"):
        sd.resume(tmp_path, Counter)
    sd.resume(tmp_path, Counter, eval_env=COUNTERS).learn(64)
    # A return from another environment is none to beat.
    assert RunFolder(tmp_path / "best").newest().manifest.eval_return == 2.4


def test_a_run_without_an_eval_env_keeps_the_released_manifest(tmp_path):
    (manifest,) = small("PPO", Counter).save(tmp_path).glob("checkpoints/*/manifest.json")
    assert "eval_env" not in json.loads(manifest.read_text())["content"]


def test_a_report_has_the_return_of_random_play(tmp_path):
    stored = RunFolder(small("PPO", COUNTERS).save(tmp_path)).newest().manifest.env
    assert random_return(stored, trust_code=True) == 2.5


def test_a_video_shows_the_first_sub_environment(tmp_path):
    av = pytest.importorskip("av")

    class Drawn(Counters):
        def render(self):
            return tuple(np.full((8, 8, 3), shade, np.uint8) for shade in (255, 0))

    sd.evaluate(small("PPO", Counters).agent, Drawn((4, 9)), 2, video=tmp_path / "v.mp4")
    with av.open(tmp_path / "v.mp4") as video:
        shades = [frame.to_ndarray(format="gray").mean() for frame in video.decode()]
    assert len(shades) == 5 and min(shades) > 200


def test_recording_asks_for_one_copy(tmp_path):
    with pytest.raises(sd.SamedeviceError, match="Name one copy"):
        sd.record(small("PPO", Counters).agent, tmp_path / "demos")
