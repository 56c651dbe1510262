"""Runners and learners on real Ray, on loopback."""

import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

import samedevice as sd
from examples.a2c import A2C
from samedevice.data.parallel import DataParallelGroup
from samedevice.data.rollout import Batch
from samedevice.distributed.session import Session, places
from tests.support.envs import Counter, Faulty, Strict
from tests.support.goal_envs import Trail
from tests.support.teams import Crew
from tests.support.training import (
    ROOT,
    algorithm_of,
    assert_same_weights,
    assert_stepped_on,
    command,
    next_batch,
    small,
    weights,
)

MASKED = partial(Strict, "nested", "mixed", "info")
DISCRETE = partial(Strict, "vector", "multidiscrete", "info")
CONTINUOUS = partial(Trail, continuous=True)
SMOOTH = {"use_sde": True, "sde_sample_freq": 7}


@pytest.fixture
def gpus_on_ray(local_ray, simulated):
    """One Ray for all of a test's trainers, with two simulated GPUs."""
    with closing(Session(None)):
        yield simulated


def test_a_share_of_a_gpu_cannot_span_two():
    assert places({"CPU": 8, "GPU": 2}, 1, 0.6) == 2
    assert places({"CPU": 8, "GPU": 1}, 1, 0.25) == 4
    assert places({"CPU": 1}, 0.1, 0) == 10


def test_joined_batches_keep_the_last_observations_in_order():
    parts = [next_batch(small("PPO", partial(Counter, length), n_envs=1)) for length in (4, 3)]
    whole = Batch.joined(parts)
    assert whole.steps == 32
    assert whole.last_observations["real"].ravel().tolist() == [3, 4, 3, 4, 3, 4, 3, 3, 4]


@pytest.mark.parametrize(
    ("cuts", "shards"),
    [([0, 2, 3, 7], [(0, 3, 0.6), (3, 10, 1.4)]), ([0], [(0, 10, 0.0), (0, 10, 2.0)])],
)
def test_learners_cut_a_minibatch_between_sequences(cuts, shards):
    group = DataParallelGroup()
    for rank, (start, stop, weight) in enumerate(shards):
        group.rank, group.size = rank, 2
        assert group.shard(np.array(cuts), 10) == (slice(start, stop), weight)


def test_an_address_where_no_ray_answers_is_refused(local_ray):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=lambda: server.accept()[0].send(b"HTTP/1.1 400 Bad")).start()
        with pytest.raises(sd.SamedeviceError, match="no Ray cluster answers"):
            small("PPO", Counter, runners=1, ray_address=address)
    for wrong, message in (address, "refused"), ("ray://127.0.0.1:1", "HOST:PORT"):
        with pytest.raises(sd.SamedeviceError, match=message):
            small("PPO", Counter, runners=1, ray_address=wrong)


def test_an_environment_that_cannot_be_sent_is_refused_before_ray_starts(local_ray):
    with pytest.raises(sd.SamedeviceError, match="cannot be sent"):
        small("PPO", partial(Counter, threading.Lock()), runners=1)


@pytest.mark.slow
@pytest.mark.sample
def test_runners_feed_a_gpu_learner_and_resume_exactly(gpus_on_ray, tmp_path):
    for options in {"runners": 4000, "n_envs": 4000}, {"learners": 3, "device": "cuda"}:
        with pytest.raises(sd.SamedeviceError, match="but the cluster has"):
            small("PPO", Counter, **options)
    options = {"runners": 2, "cpus_per_runner": 0.5, "memory": "gru", "device": "cuda"}
    with small("PPO", MASKED, n_envs=3, gpus_per_runner=0.25, **options) as trainer:
        trainer.learn(96).save(tmp_path)
        assert_stepped_on(trainer.learn(192), "cuda:0")
    with sd.resume(tmp_path, MASKED) as resumed:
        assert_same_weights(resumed.learn(192).agent, trainer.agent)
    assert sd.resume(tmp_path, MASKED, runners=0).learn(192).steps == 192


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("DQN", DISCRETE, {}),
        ("SAC", DISCRETE, {}),
        ("POCA", partial(Crew, mask="info", other_action="box"), {}),
        ("PPO", DISCRETE, {"imitation": "gail"}),
        ("PPO", CONTINUOUS, SMOOTH),
        ("TD3", CONTINUOUS, {"noise_type": "ornstein-uhlenbeck", "her": True}),
        ("TQC", CONTINUOUS, SMOOTH),
    ],
)
def test_every_algorithm_runs_threaded_with_runners(gpus_on_ray, tmp_path, algorithm, env, options):
    options = options | {"runners": 2, "threaded": True, "memory": "lstm", "device": "cuda"}
    if "imitation" in options:
        sd.record("random", tmp_path / "demos", env, episodes=3)
        options["demos"] = tmp_path / "demos"
    with small(algorithm, env, **options) as trainer:
        assert_stepped_on(trainer.learn(64), "cuda:0")
        trainer.save(tmp_path / "run")
        trainer.step()
    with sd.resume(tmp_path / "run", env) as resumed:
        resumed.step()
    assert_same_weights(resumed.agent, trainer.agent)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        pytest.param("PPO", MASKED, {"memory": "gru", "target_kl": 1}, marks=pytest.mark.sample),
        ("DQN", DISCRETE, {"prioritized_replay": True, "memory": "lstm"}),
        ("SAC", MASKED, {}),
        ("POCA", Crew, {}),
        ("PPO", CONTINUOUS, SMOOTH),
        ("TD3", CONTINUOUS, {"her": True}),
        ("TQC", CONTINUOUS, SMOOTH | {"her": True, "memory": "gru"}),
    ],
)
def test_two_learners_on_two_gpus_take_the_step_of_one(gpus_on_ray, algorithm, env, options):
    alone = small(algorithm, env, device="cuda", **options)
    with small(algorithm, env, device="cuda", learners=2, **options) as shared:
        for trainer in alone, shared:
            trainer.step()
        assert shared._learner.group.size == 2
        (replica,) = shared._learner._replicas
        assert replica.send("gpu_identity").receive(60)[1] == "1"
    assert_stepped_on(shared, "cuda:0")
    assert_same_weights(shared.agent, alone.agent, tolerance=1e-5)


class Unused(torch.nn.Module):
    """An encoder with a weight that no loss depends on."""

    def __init__(self, space):
        super().__init__()
        self.used, self.unused = torch.nn.Linear(space.shape[0], 8), torch.nn.Linear(2, 2)

    def forward(self, observations):
        return self.used(observations)


@pytest.mark.slow
def test_two_learners_take_the_step_of_one_for_a_toolkit_algorithm(gpus_on_ray, monkeypatch):
    seen, shard = [], DataParallelGroup.shard

    def noting_weights(*arguments):
        rows, weight = shard(*arguments)
        seen.append(weight)
        return rows, weight

    monkeypatch.setattr(DataParallelGroup, "shard", noting_weights)
    options = {"seed": 0, "progress": False, "device": "cuda", "net_arch": [8], "n_envs": 3}
    options |= {"memory": "gru", "memory_size": 4, "sequence_length": 8}
    alone = A2C("CartPole-v1", **options)
    with A2C("CartPole-v1", learners=2, **options) as shared:
        for trainer in alone, shared:
            trainer.step()
            trainer.set(ent_coef=0.5)
            trainer.learn(96)
    assert len(seen) == 4 and 0 < seen[0] < 1  # three sequences cannot be shared evenly
    assert_same_weights(shared.agent, alone.agent, tolerance=1e-5)


@pytest.mark.slow
def test_a_weight_that_is_in_no_learners_loss_does_not_move(gpus_on_ray):
    with small("PPO", "CartPole-v1", device="cuda", learners=2, encoder=Unused) as trainer:
        before = {name: tensor.clone() for name, tensor in weights(trainer.agent).items()}
        after = weights(trainer.learn(64).agent)
        moments = algorithm_of(trainer).optimizers["main"].moments
    for layer, moves in (".used.", True), (".unused.", False):
        assert {not torch.equal(before[k], after[k]) for k in before if layer in k} == {moves}
        assert any(layer in name for name in moments) == moves


@pytest.mark.slow
def test_a_lost_learner_is_replaced(local_ray):
    with small("PPO", DISCRETE, learners=2) as trainer:
        trainer.step()
        trainer._learner._replicas[0].kill()
        with pytest.warns(sd.SamedeviceWarning, match="learner 1 was lost"):
            trainer.step()
        trainer.step()
        assert trainer._learner.group.size == 2


@pytest.mark.slow
def test_an_exception_in_a_runner_reaches_the_caller(local_ray):
    trainer = small("PPO", lambda: Faulty(Counter(), lambda *_: 1 / 0), runners=1)
    with trainer, pytest.raises(ZeroDivisionError, match="In runner 0"):
        trainer.step()


@pytest.mark.slow
def test_two_cpu_runners_and_a_gpu_learner_solve_cartpole(local_ray, tmp_path):
    flags = "--runners", 2, "--seed", 0, "--steps", "50k", "--out", tmp_path
    result = command("train", "ppo", "CartPole-v1", "--simulate", *flags)
    assert result.returncode == 0 and "device cuda:0" in result.stderr, result.stderr
    assert sd.evaluate(sd.load(tmp_path), episodes=20).mean_return >= 475


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_process_outlives_the_command(local_ray, tmp_path, ending):
    words = [sys.executable, "-m", "samedevice", "train", "ppo", "CartPole-v1", "--runners", "1"]
    words += ["--steps", "10m", "--out", str(tmp_path)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "steps/s" in line)
        process.send_signal(getattr(signal, ending))
        process.wait(60)
    assert (sd.resume(tmp_path, runners=0).steps > 0) == (ending != "SIGKILL")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray has several nodes only on Linux")
def test_losing_a_runner_and_then_its_node_loses_no_run(local_ray):
    program = [sys.executable, "-m", "samedevice", "check", ROOT / "tests/distributed/two_nodes.py"]
    result = subprocess.run(program, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("is being replaced") >= 2
