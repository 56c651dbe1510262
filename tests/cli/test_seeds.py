"""`--seeds`, and the commands that take its folder."""

import json
import shutil

import pytest

import samedevice as sd
from samedevice.cli.main import main
from tests.support.training import assert_same_weights, command

TRAIN = ["train", "ppo", "CartPole-v1", "--n-steps=8", "--n-envs=2", "--eval-every=0", "--no-fused"]


def train(out, *words, seeds="0,1", steps=32):
    return main(
        [*TRAIN, f"--steps={steps}", "--jobs=1", "--seeds", seeds, "--out", str(out), *words]
    )


def checkpoints(out):
    return {run.name: max(run.glob("checkpoints/0*")).name for run in out.glob("seed-*")}


def test_finished_seeds_are_skipped_begun_ones_go_on_and_new_ones_are_added(tmp_path):
    assert train(tmp_path) == 0
    before = checkpoints(tmp_path)
    assert train(tmp_path, seeds="0,1,2") == 0
    assert checkpoints(tmp_path) == before | {"seed-2": before["seed-0"]}
    assert train(tmp_path, seeds="1", steps=64) == 0
    assert [sd.resume(tmp_path / f"seed-{seed}").steps for seed in range(3)] == [32, 64, 32]


@pytest.mark.parametrize(("first", "second"), [(["--gamma=0.5"], []), ([], ["--gamma=0.5"])])
def test_another_experiment_is_neither_skipped_nor_mixed_in(tmp_path, capsys, first, second):
    assert train(tmp_path, *first, seeds="0") == 0
    assert train(tmp_path, *second, seeds="0") == train(tmp_path, *second, seeds="5") == 2
    assert "whose gamma is" in capsys.readouterr().err and [*checkpoints(tmp_path)] == ["seed-0"]


def test_eval_resume_and_diagnose_take_the_folder(tmp_path, capsys):
    train(tmp_path)
    assert main(["resume", str(tmp_path), "--steps=48", "--jobs=1"]) == 0
    assert {name[-7:] for name in checkpoints(tmp_path).values()} == {"step-48"}
    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--episodes=2", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    each = [sd.evaluate(sd.load(tmp_path / f"seed-{s}"), episodes=2).mean_return for s in (0, 1)]
    assert printed["mean_return"] == sum(each) / 2 and printed["mean_interval"] == sorted(each)
    main(["diagnose", str(tmp_path), "--json"])
    assert len(json.loads(capsys.readouterr().out)) == 2
    assert main(["export", str(tmp_path)]) == 2
    assert "Name one of seed-0, seed-1" in capsys.readouterr().err


def test_a_seed_that_diverges_does_not_stop_the_others(tmp_path, capsys):
    assert train(tmp_path, "--learning-rate=1e30", "--optimizer=sgd", "--max-grad-norm=none") == 2
    assert "seed-1" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.sample
def test_side_by_side_each_seed_is_the_run_that_it_would_be_alone(tmp_path):
    done = command(*TRAIN, "--steps=32", "--seeds=0,1,2", "--jobs=2", "--out", tmp_path / "a")
    assert done.returncode == 0 and "seed-2: PPO on CartPole-v1" in done.stderr
    train(tmp_path / "b", seeds="2")
    assert_same_weights(*(sd.load(tmp_path / each / "seed-2") for each in "ab"))


@pytest.mark.parametrize("words", [["eval", "--episodes=1"], ["diagnose"], ["report"]])
def test_a_seed_that_failed_at_once_is_named(tmp_path, capsys, words):
    train(tmp_path)
    shutil.rmtree(tmp_path / "seed-1/checkpoints")
    (tmp_path / "seed-1/.lock").touch()
    capsys.readouterr()
    main([*words, str(tmp_path), *["--no-baseline", "--episodes=0"] * (words == ["report"])])
    assert "seed-1" in capsys.readouterr().err
