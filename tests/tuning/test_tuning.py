"""Searching for options, on real Ray where a test says so."""

import csv
import json
import signal
import subprocess
import sys
import weakref
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from ray import tune

import samedevice as sd
from samedevice.cli.main import main
from samedevice.config import PPOOptions
from samedevice.config.search import Dimension, options_in
from samedevice.distributed.session import Session
from samedevice.runs.trial_history import TrialHistory
from samedevice.tuning.schedulers import first_configs, perturbed
from samedevice.tuning.trial import report_unless_exit
from tests.support.envs import Counter, Faulty
from tests.support.goal_envs import Trail
from tests.support.training import ON_POLICY, ROOT, assert_same_weights, command
from tests.support.vector_envs import Counters, Only

COMMON = {"seed": 0, "progress": False, "device": "cpu", "net_arch": [8], "n_envs": 2}
COMMON |= {"batch_size": 16}
OFF_POLICY = {"learning_starts": 40, "train_freq": 25, "buffer_size": 300}
SMALL = COMMON | ON_POLICY | {"device": "auto"}
SPACE = {"learning_rate": "log:1e-5:1e-3", "gamma": "0.9:0.999"}
STORED = ROOT / "tests/tuning/stored"


def test_ranges_are_read_as_people_write_them():
    assert Dimension.parse("x", "LOG: 1e-5 : 1e-3") == Dimension("log10_x", -5, -3)
    assert Dimension.parse("x", (1, "2k")) == Dimension.parse("x", "1:2000")
    assert Dimension.parse("x", "[64, 64],[8]").choices == ([64, 64], [8])
    config = {"log10_learning_rate": -3, "n_epochs": 2.6, "gamma": 0.5}
    assert options_in(config, PPOOptions) == {"learning_rate": 1e-3, "n_epochs": 3, "gamma": 0.5}


def test_a_log_range_is_searched_in_log_space_and_never_left():
    space, rng = [Dimension.parse("rate", "log:1e-5:1e-1")], np.random.default_rng(0)
    configs = first_configs(space, 4, rng)
    assert sorted(int(np.floor(each["log10_rate"])) for each in configs) == [-5, -4, -3, -2]
    for _ in range(200):
        configs.append(perturbed(configs[-1], space, rng))
    assert all(-5 <= each["log10_rate"] <= -1 for each in configs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--space learnig_rate=0:1", "Did you mean learning_rate?"),
        ("--space gamma", "NAME=RANGE"),
        ("--space gamma=0.9:1.5", "gamma cannot be 1.5"),
        ("--space gamma=0.9:0.1", "LOW < HIGH"),
        ("--space gamma=log:0:1", "0 < LOW"),
        ("--space gamma=a:b", "is no range"),
        ("--space gamma=0.9,0.99", "a range of numbers for pb2"),
        ("--space memory_size=8:16", "The asha scheduler can"),
        ("--space gamma=0:1 --population 1", "at least 2"),
        ("--space gamma=0:1 --runners 2", "no runners"),
        ("--space gamma=0:1 --device cuda", "gpus_per_trial"),
        ("", "give a space"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(local_ray, tmp_path, capsys, flags, message):
    assert main(["tune", "ppo", "CartPole-v1", "--out", f"{tmp_path}/o", *flags.split()]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "o").exists()


def test_a_new_config_holds_from_the_first_step_after_an_exploit(local_ray, tmp_path, monkeypatch):
    kind = sd.trainable("ppo", "CartPole-v1", steps_per_report=64, **SMALL)
    donor, recipient = kind({"log10_learning_rate": -2, "seed": 1}), kind({"seed": 2})
    donor.train()
    donor.save_checkpoint(tmp_path)
    recipient.train()
    assert recipient.reset_config({"log10_learning_rate": -4, "gamma": 0.5, "seed": 2})
    recipient.load_checkpoint(tmp_path)
    assert_same_weights(recipient.trainer.agent, donor.trainer.agent)

    rates, fused = [], torch._fused_adam_
    recipient.trainer.set(fused=False)
    monkeypatch.setattr(
        torch, "_fused_adam_", lambda *a, **k: (rates.append(k["lr"]), fused(*a, **k))
    )
    result = recipient.train()
    assert result["learning_rate"] == 1e-4
    assert set(rates) == {torch.tensor(1e-4).item()}  # in float32
    assert result["options"] == {"learning_rate": 1e-4, "gamma": 0.5, "seed": 1}


def test_a_trial_takes_a_function_from_its_job_and_never_from_a_checkpoint(local_ray, tmp_path):
    options = SMALL | {"steps": 128, "steps_per_report": 64}
    kind = sd.trainable("ppo", "CartPole-v1", learning_rate=lambda left: left / 100, **options)
    donor, same, plain = kind({}), kind({}), sd.trainable("ppo", "CartPole-v1", **options)({})
    donor.train()
    donor.save_checkpoint(tmp_path)
    for trial in same, plain:
        trial.load_checkpoint(tmp_path)
    assert same.train()["learning_rate"] == 0.0025
    assert not plain.trainer.options.schedule_functions()


@pytest.mark.slow
def test_a_search_takes_functions(local_ray, tmp_path):
    (tmp_path / "rates.py").write_text("def low(left): return 0.1\ndef high(left): return 0.3")
    space = {"clip_range": [f"{tmp_path / 'rates.py'}:{name}" for name in ("low", "high")]}
    options = SMALL | {"steps": 128, "rounds": 2, "population": 2, "scheduler": "pbt"}
    rate, out, witness = lambda left: left / 100, tmp_path / "search", Witness()
    sd.tune("ppo", Counter, space, out=out, learning_rate=rate, callbacks=[witness], **options)
    assert {result["learning_rate"] for result in witness.results} == {0.0075, 0.0025}
    with pytest.raises(sd.SamedeviceError, match="again with --learning-rate"):
        sd.resume_tuning(out, Counter)
    with pytest.raises(sd.SamedeviceError, match=r"clip_range is .*--trust-code"):
        sd.resume_tuning(out, Counter, learning_rate=rate)
    assert sd.resume_tuning(out, Counter, learning_rate=rate, trust_code=True).exploits


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_histories_of_every_format_version_open_and_give_their_lineage(folder):
    history = TrialHistory.read(folder)
    with (folder / "schedules.csv").open() as file:
        rows = [(int(r["of_trial"]), int(r["trial"])) for r in csv.DictReader(file)]
    assert [(t, each.trial) for t in range(4) for each in history.schedule(t)] == rows
    assert history.exploits


def test_a_history_cannot_point_outside_its_folder(tmp_path):
    whole = json.loads((STORED / "v1/tuning.json").read_text())
    whole["content"]["rounds"][0]["checkpoint"] = "../elsewhere"
    (tmp_path / "tuning.json").write_text(json.dumps(whole))
    with pytest.raises(sd.SamedeviceError, match="is damaged"):
        sd.resume_tuning(tmp_path)


def test_a_resume_keeps_the_rounds_whose_checkpoints_are_gone():
    history = TrialHistory.read(STORED / "v1")
    history.search, history.finished = history.search.model_copy(update={"scheduler": "none"}), []
    for done in history.rounds:
        done.checkpoint = "kept" * ((done.trial, done.round) in [(0, 3), (1, 2)])
    history.rewind()
    assert [(done.trial, done.round) for done in history.rounds if done.trial] == [(1, 1), (1, 2)]
    assert history.finished == [0] and len(history.rounds) == 5


class Witness(tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        pytest.param("examples/envs/dials.py:DialsEnv", marks=pytest.mark.sample),
    ],
    ids=["cartpole", "dials"],
)
def test_pb2_on_quarter_gpus(local_ray, tmp_path, monkeypatch, env):
    monkeypatch.chdir(ROOT)
    witness = Witness()
    options = SMALL | {"steps": 640, "rounds": 5, "gpus_per_trial": 0.25, "callbacks": [witness]}
    with sd.simulate() as gpu:
        result = sd.tune("ppo", env, SPACE, out=tmp_path, **options)
    assert not gpu.findings and gpu.operators["cuda:0"] and result.exploits >= 3
    assert len(witness.results) == 20 and len({each["pid"] for each in witness.results}) < 8
    for each in witness.results:  # the metric is the very number that the optimizer was given
        proposed = 10 ** json.loads(each["searched"])["log10_learning_rate"]
        assert each["learning_rate"] == each["options"]["learning_rate"] == pytest.approx(proposed)
    assert [each["steps"] for each in result.schedule] == [128, 256, 384, 512, 640]
    assert sd.evaluate(sd.load(result.best), env, seed=10_000).mean_return == result.best_return


@pytest.mark.slow
def test_asha_stops_trials_and_searches_what_pbt_cannot(local_ray, tmp_path):
    space = {"learning_rate": "log:1e-5:1e-1", "net_arch": [[4], [8, 8]]}
    options = {k: v for k, v in SMALL.items() if k != "net_arch"} | {"steps": 1500, "rounds": 5}
    sd.tune("ppo", "CartPole-v1", space, scheduler="asha", population=6, out=tmp_path, **options)
    history = TrialHistory.read(tmp_path)
    assert 6 <= len(history.rounds) < 30 and not history.exploits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "best_return"),
    [({}, 2.5), ({"eval_env": partial(Counter, length=7), "eval_every": 32}, 7)],
    ids=["its own", "eval_env"],
)
def test_a_vector_environment_is_tuned(local_ray, tmp_path, more, best_return):
    options = SMALL | more | {"steps": 128, "rounds": 2, "population": 2, "scheduler": "pbt"}
    result = sd.tune("ppo", Counters, SPACE, out=tmp_path, **options)
    assert result.best_return == best_return and result.exploits
    if more:
        with pytest.raises(sd.SamedeviceError, match="--eval-env"):
            sd.resume_tuning(tmp_path, Counters)
    assert sd.resume_tuning(tmp_path, trust_code=True).best_return == best_return


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "space", "more"),
    [
        ("td3", {"noise_std": "0.05:0.5", "n_sampled_goal": "1:8"}, {"her": True}),
        ("tqc", {"top_quantiles_to_drop_per_net": "0:5"}, {"use_sde": True}),
    ],
)
def test_off_policy_options_are_tuned(local_ray, tmp_path, algorithm, space, more):
    options = COMMON | OFF_POLICY | more | {"steps": 600, "rounds": 3, "population": 2}
    env, witness = partial(Trail, continuous=True), Witness()
    options |= {"device": "auto", "scheduler": "pbt", "callbacks": [witness]}
    result = sd.tune(algorithm, env, space, out=tmp_path, **options)
    assert result.exploits and len(witness.results) == 6
    for name in space:
        assert len({each["options"][name] for each in witness.results}) > 1
    assert sd.evaluate(sd.load(result.best), env, seed=10_000).mean_return == result.best_return


def raise_in_a_finalizer(error):
    def fail():
        raise error

    weakref.finalize(set(), fail)


def test_an_exit_that_lands_in_a_finalizer_prints_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "unraisablehook", report_unless_exit)
    raise_in_a_finalizer(SystemExit(1))
    assert capsys.readouterr().err == ""
    raise_in_a_finalizer(ValueError("a fault"))
    assert "ValueError: a fault" in capsys.readouterr().err


def test_a_singleton_is_refused_before_ray_starts(tmp_path):
    with pytest.raises(sd.SamedeviceError, match="cannot be made twice"):
        sd.tune("ppo", Only, SPACE, out=tmp_path, steps=640, **SMALL)


@pytest.mark.slow
def test_a_trial_that_diverges_is_replaced(local_ray, tmp_path):
    space, options = {"learning_rate": [1e-3, 1e30]}, {"population": 2, "steps": 256, "rounds": 4}
    result = sd.tune("ppo", "Pendulum-v1", space, scheduler="pbt", out=tmp_path, **SMALL, **options)
    assert result.exploits and TrialHistory.read(tmp_path).newest(result.best_trial).steps == 256


@pytest.mark.slow
def test_what_cannot_run_ends_the_search_with_its_cause(local_ray, tmp_path):
    options = SMALL | {"steps": 64, "rounds": 2, "population": 2}
    with closing(Session(None)):
        with pytest.raises(sd.SamedeviceError, match="but the cluster has"):
            sd.tune("ppo", Counter, SPACE, out=tmp_path, cpus_per_trial=4000, **options)
        with pytest.raises(ZeroDivisionError):
            sd.tune(
                "ppo", lambda: Faulty(Counter(), lambda *_: 1 / 0), SPACE, out=tmp_path, **options
            )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(("ending", "scheduler"), [("SIGKILL", "pb2"), ("SIGINT", "none")])
def test_a_search_that_was_stopped_resumes(local_ray, tmp_path, ending, scheduler):
    words = [sys.executable, "-m", "samedevice", "tune", "ppo", "CartPole-v1", "--out", tmp_path]
    words += f"--space gamma=0.9:0.99 --population 2 --steps 40k --scheduler {scheduler}".split()
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("round 4/"))
        process.send_signal(getattr(signal, ending))
        assert process.wait(120)
    result = command("resume", tmp_path)
    assert result.returncode == 0 and "round 10/10" in result.stderr, result.stderr
    assert "Traceback" not in result.stderr
    assert len(list(tmp_path.glob("trials/part-2/trial-0/checkpoint_*"))) <= 4
    done = [(each.round, each.trial) for each in TrialHistory.read(tmp_path).rounds]
    assert done == [(number, trial) for number in range(1, 11) for trial in range(2)]
    assert sd.resume(tmp_path / "best").steps >= 40_000


@pytest.mark.slow
def test_the_trainable_runs_in_a_users_own_tuner(local_ray, tmp_path):
    with closing(Session(None)):
        results = tune.Tuner(
            sd.trainable("ppo", Counter, steps=64, steps_per_report=32, **SMALL),
            param_space={"gamma": tune.grid_search([0.5, 0.9])},
            run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
        ).fit()
    assert {each.metrics["options"]["gamma"] for each in results} == {0.5, 0.9}
    assert sd.resume(results[0].checkpoint.path, Counter).steps == 64


def tune_with(callback, out):
    options = SMALL | {"steps": 96, "rounds": 3, "population": 2, "scheduler": "pbt"}
    result = sd.tune("ppo", "CartPole-v1", SPACE, out=out, callbacks=[callback], **options)
    assert result.exploits
    return TrialHistory.read(out)


@pytest.mark.slow
@pytest.mark.sample
def test_mlflow_gets_every_round_and_the_last_options(local_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    store = (tmp_path / "mlruns").as_uri()
    history = tune_with(MLflowLoggerCallback(store, experiment_name="a"), tmp_path / "search")
    client = mlflow.MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("a").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["trial-0", "trial-1"]
    for run in runs:
        assert len(client.get_metric_history(run.info.run_id, "score")) == 3
        last = history.newest(int(run.info.run_name[-1]))
        assert float(run.data.params["gamma"]) == last.options["gamma"]


@pytest.mark.slow
def test_wandb_logs_each_trial_offline(local_ray, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    pytest.importorskip("wandb")
    from ray.air.integrations.wandb import WandbLoggerCallback

    tune_with(WandbLoggerCallback(project="a", dir=str(tmp_path)), tmp_path / "search")
    logs = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert len(logs) == 2 and all(log.count(b"approx_kl") >= 3 for log in logs)
