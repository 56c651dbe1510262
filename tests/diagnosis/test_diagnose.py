"""`sd.diagnose`, on runs with planted faults and on logs that are written by hand."""

import json
import time
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import samedevice as sd
from benchmarks.planted_faults import FAULTS, TASKS, diagnosed
from samedevice.cli.main import main
from samedevice.diagnosis import diagnoses
from samedevice.diagnosis.evidence import Evidence
from samedevice.diagnosis.log import Log, Tally
from tests.support.training import ROOT, small


class Flat(gym.Env):
    """Of its observation, the first entry varies, the second never, and the third is saturated."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,))

    def __init__(self, reward=0.0, length=5, seconds=0.0):
        self.reward, self.length, self.seconds = reward, length, seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        drawn = self.np_random.uniform(-1, 1, 3)
        return np.float32(drawn * (1, 0, 15)).clip(-1, 1)

    def step(self, action):
        self.t += 1
        time.sleep(self.seconds)
        return self.observe(), self.reward, self.t == self.length, False, {}


def kinds(run):
    return [each.kind for each in sd.diagnose(run)]


def from_logs(curve, spec, options=None, **metrics):
    """The diagnoses of 40 iterations, whose returns and metrics are functions of 0 to 1."""
    log, rng = Log(1), np.random.default_rng(0)
    for at in range(40):
        own = {name: of(at / 39) for name, of in metrics.items()}
        logged = {"steps": 1000 * (at + 1), "iteration": at + 1, "policy_loss": 0.0} | own
        log.add(logged, rng.normal(curve(at / 39), 5, 20).tolist())
    return {each.kind: each for each in diagnoses(Evidence(log, spec, options or {}, True))}


@pytest.fixture(scope="module")
def spec():
    return small("PPO", "CartPole-v1").agent.policy.spec


def test_tallies_join_as_their_numbers_do():
    joined = Tally.joined([Tally.of([1, 3]), Tally(), Tally.of([8])])
    assert joined == pytest.approx((3, 4, 26 / 3, 8))


def test_a_log_of_many_short_episodes_stays_small():
    log = Log(1)
    for at in range(1, 2001):
        log.add({"steps": 100 * at, "iteration": at}, [0.0, 1.0] * 50)
    assert len(json.dumps(log.state())) < 20_000
    every = Tally.joined(point.tally for point in log.series()["return"])
    assert every == pytest.approx((200_000, 0.5, 0.25, 1))


def test_what_is_normal_in_a_mastered_task_is_a_cause_only_in_a_failing_run(spec):
    metrics = {"entropy": lambda t: 0.6 * (t < 0.5), "approx_kl": lambda t: 0.3 * (0.49 < t < 0.52)}
    assert not from_logs(lambda t: min(300 * t, 100), spec, **metrics)
    found = from_logs(lambda t: min(300 * t, 100) if t < 0.5 else 30, spec, **metrics)
    assert [*found] == ["entropy-collapsed", "kl-spike", "return-collapsed"]
    # The fall is at step 21,000, in a stretch of two iterations.
    assert "fell by step 23,000" in found["return-collapsed"].message


def test_a_dip_that_is_over_and_a_task_that_changes_are_no_collapse(spec):
    assert not from_logs(lambda t: 10 if t < 0.1 or 0.5 < t < 0.7 else 100, spec)
    falling = lambda t: 100 * (0.1 < t < 0.6)  # noqa: E731
    assert "return-collapsed" in from_logs(falling, spec)
    assert not from_logs(falling, spec, {"curriculum": {"size": []}})


def test_lucky_first_episodes_do_not_hide_a_gain(spec):
    log = Log(1)
    log.add({"steps": 1000, "iteration": 1, "policy_loss": 0.0}, [65.0, 90.0, 84.0, 92.0])
    for at in range(2, 20):
        log.add({"steps": 1000 * at}, [92.0, 94.0] * 5)
    assert not diagnoses(Evidence(log, spec, {}, True))


def test_episodes_that_stop_ending_are_named(spec):
    log = Log(1)
    for at in range(1, 11):
        log.add({"steps": 1000 * at, "iteration": at}, [-5.0] * (at == 2))
    (found,) = diagnoses(Evidence(log, spec, {}, True))
    assert found.message.startswith("no episode has ended since step 2,000, in 8,000 steps")


def test_a_flat_return_is_random_play_unless_the_run_began_better_or_is_better_when_greedy(spec):
    assert [*from_logs(lambda t: 50, spec)] == ["no-better-than-random"]
    assert not from_logs(lambda t: 50, spec, {"init_from": "runs/a"})
    dqn = spec.model_copy(update={"head": "values"})
    assert not from_logs(lambda t: 50, dqn, {"eval_episodes": 5}, eval_return=lambda t: 90)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "TD3"])
@pytest.mark.sweep(3)
def test_a_trainer_its_folder_and_its_logs_alone_tell_the_same(tmp_path, device, algorithm):
    options = {"env_kwargs": {"reward": 1.0}, "device": device, "eval_every": 0}
    trainer = small(algorithm, Flat, out=tmp_path / "a", **options)
    while trainer.steps < 400:
        trainer.step()
    found = sd.diagnose(trainer)
    named = {each.kind: each.message.split()[0] for each in found}
    assert named["observation-constant"] == "observation[1]"
    assert named["observation-clipped"] == "observation[2]"
    assert found == sd.diagnose(tmp_path / "a")  # whose only checkpoint is from before step 1
    assert found == sd.diagnose(trainer.save(tmp_path / "b"))
    assert found == sd.diagnose(sd.resume(tmp_path / "b", Flat))


def test_rollouts_of_tensors_are_measured_as_arrays_are(device):
    swarm = f"{ROOT}/examples/envs/swarm.py:SwarmEnv"
    options = {"env_kwargs": {"num_envs": 8, "device": device}, "n_envs": None, "device": device}
    metrics = small("PPO", swarm, log_std_init=6, **options).step()
    assert metrics["nonzero_rewards"] == 1 and metrics["constant_inputs"] == 0
    assert metrics["actions_at_bounds"] > 0.95


@pytest.mark.parametrize(
    ("given", "kind"),
    [({}, "no-reward"), ({"reward": -1.0, "length": 0}, "no-episode-ends")],
)
def test_a_dead_run_gets_one_warning(given, kind):
    trainer = small("PPO", Flat, env_kwargs=given, n_steps=250, batch_size=500, n_epochs=1)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        trainer.learn(1000)
        assert not seen
        trainer.learn(10_000).learn(11_000)
    assert len(seen) == 1 and f"({kind})" in str(seen[0].message)


def test_a_gpu_that_waits_for_the_environment_is_named(simulated):
    slow = {"reward": 1.0, "seconds": 0.01}
    trainer = small("PPO", Flat, env_kwargs=slow, device="cuda", n_envs=8, n_steps=8, batch_size=64)
    assert "gpu-idle" in kinds(trainer.learn(256))


def test_the_command_prints_cause_evidence_and_help(tmp_path, capsys):
    small("PPO", Flat, out=tmp_path).learn(64)
    assert main(["diagnose", str(tmp_path)]) == 1
    assert "no-reward: every reward in 64 steps was 0" in capsys.readouterr().out
    with pytest.raises(sd.SamedeviceError, match="no step"):
        sd.diagnose(small("PPO", Flat))
    with pytest.raises(sd.SamedeviceError, match="folder, or a trainer"):
        sd.diagnose(sd.load(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.kind}-{fault.algorithm}")
def test_a_planted_fault_is_named(fault):
    assert fault.kind in diagnosed(fault, TASKS["written"][fault.controls][0], 0, None)
