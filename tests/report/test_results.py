"""Statistics over seeds, and the tables and figures that show them."""

import csv
import shutil
from functools import partial

import numpy as np
import pytest
from PIL import Image

import samedevice as sd
from samedevice.cli.main import main
from samedevice.report.statistics import interquartile_mean, mean, probability_of_improvement
from tests.report.test_report import report
from tests.support.training import small

HOSTILE = "=_$x^2$ & 50%"


def table(*arguments, out):
    assert main(["report", *map(str, arguments), "--out", str(out)]) == 0
    return {row["run"]: row for row in csv.DictReader(out.read_text("utf-8").splitlines())}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    make = partial(small, "PPO", "CartPole-v1", eval_episodes=1, eval_every=64)
    for seed in range(3):
        make(seed=seed, out=root / f"base/seed-{seed}").learn(192).close()
        make(seed=seed, out=root / f"{HOSTILE}/seed-{seed}", gamma=0.5).learn(192).close()
    return root


def test_the_estimates_are_those_of_agarwal_et_al():
    assert interquartile_mean([100, 1, 2, 3, 4, 5, 6, -50]).value == 3.5
    assert interquartile_mean([1, 2, 9]).value == 4
    # Of the six pairs, 3 > 2, 5 > 2 and 5 > 3 are won, and 3 = 3 is a tie.
    assert probability_of_improvement([1, 3, 5], [2, 3]).value == pytest.approx(3.5 / 6)
    assert probability_of_improvement([7, 8], [1, 2]) == (1, 1, 1)
    assert mean([4]) == (4, None, None)


def test_an_interval_is_the_bootstraps_percentiles():
    # The mean of a resample of these is a binomial count over 12, whose quantiles are 3 and 9.
    assert mean([0, 1] * 6) == pytest.approx((0.5, 3 / 12, 9 / 12))
    # A resample of these has an IQM over 1 only with three or more of the one outlier.
    assert interquartile_mean([0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 10**6]).high <= 1


def test_the_headline_is_a_fresh_evaluation_of_each_final_agent(runs, tmp_path):
    agents = [sd.load(runs / f"base/seed-{seed}") for seed in range(3)]
    returns = [sd.evaluate(agent, episodes=12, seed=10_000).mean_return for agent in agents]
    rows = table(runs, "--episodes=12", out=tmp_path / "a.csv")
    row, other = rows["base"], rows[f"'{HOSTILE}"]
    assert float(row["mean"]) == pytest.approx(np.mean(returns))
    assert min(returns) - 1e-6 <= float(row["mean_low"]) < float(row["mean_high"])
    assert (row["seeds"], row["scored_seeds"], row["episodes"], row["notes"]) == (
        "3",
        "3",
        "12",
        "",
    )
    assert float(row[f"beats_{HOSTILE}"]) + float(other["beats_base"]) == pytest.approx(1)


def test_short_episodes_are_played_by_the_thousand(tmp_path):
    small("PPO", "Blackjack-v1", out=tmp_path / "cards").learn(32)
    assert table(tmp_path, out=tmp_path / "a.csv")["cards"]["episodes"] == "5000"


def test_without_playing_the_last_evaluation_counts_and_never_the_best(runs, tmp_path):
    logged = csv.DictReader((runs / "base/seed-0/progress.csv").read_text().splitlines())
    row = table(runs / "base/seed-0", "--episodes=0", out=tmp_path / "a.csv")["base"]
    assert float(row["mean"]) == float([*logged][-1]["eval_return"])
    assert "only its last logged evaluation" in row["notes"]


@pytest.mark.parametrize("ending", ["html", "csv", "tex", "svg"])
def test_no_seed_drops_out_unsaid(runs, tmp_path, ending):
    shutil.copytree(runs / "base", base := tmp_path / "base")
    (base / "seed-1/progress.csv").unlink()
    for checkpoint in (base / "seed-2/checkpoints").iterdir():
        (checkpoint / "manifest.json").write_text("{")
    plays = ["--episodes=0"] * (ending != "svg")
    assert main(["report", str(base), *plays, "--out", f"{tmp_path}/a.{ending}"]) == 0
    text = " ".join((tmp_path / f"a.{ending}").read_text("utf-8").split())
    assert "seed 1 (1 of 2) has no" in text and "seed-2" in text


def test_each_ending_is_what_it_names(runs, tmp_path):
    for ending, start in ("PDF", b"%PDF"), ("svg", b"<?xml"), ("png", b"\x89PNG"):
        out = tmp_path / f"a.{ending}"
        words = ["--no-baseline", "--smooth=0.2", "--against=time", "--out", str(out)]
        assert main(["report", str(runs), *words]) == 0 and out.read_bytes().startswith(start)
        assert (
            main(["report", str(runs / "base/seed-0"), *words[:-1], f"{tmp_path}/b.{ending}"]) == 0
        )
    assert "=_$x^2$ &amp; 50% (3 seeds)" in (tmp_path / "a.svg").read_text("utf-8")
    pixels = np.asarray(Image.open(tmp_path / "a.png").convert("RGB"))
    assert (pixels == (0xD5, 0x5E, 0)).all(2).any(0).sum() > 200
    assert main(["report", str(runs), "--episodes=1", "--out", f"{tmp_path}/a.tex"]) == 0
    assert (
        r"=\_\$x\textasciicircum{}2\$ \& 50\% & CartPole-v1 & 3" in (tmp_path / "a.tex").read_text()
    )


@pytest.mark.parametrize("ending", ["csv", "tex", "png"])
@pytest.mark.sweep(3)
def test_only_a_report_is_replaced(runs, tmp_path, ending):
    words = [
        "report",
        str(runs / "base"),
        "--no-baseline",
        "--out",
        str(out := tmp_path / f"a.{ending}"),
    ]
    words += ["--episodes=0"] * (ending != "png")
    assert main(words) == main(words) == 0
    out.write_text("my paper")
    assert main(words) == 2 and out.read_text() == "my paper"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out=a.docx"], "cannot end in .docx"),
        (["--out=a.csv", "--smooth=0.1"], "no effect"),
        (["--smooth=7"], "from 0 to 1"),
        (["--out=a.pdf", "--metric=entropi"], "Did you mean entropy?"),
    ],
)
def test_a_mistake_writes_nothing(runs, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["report", str(runs), *words]) == 2
    assert message in capsys.readouterr().err and not [*tmp_path.iterdir()]


def test_the_page_has_each_runs_diagnosis(tmp_path):
    small("DQN", "CartPole-v1", learning_starts=5000, out=tmp_path).learn(200)
    assert "no-updates" in report(tmp_path, "--episodes=1", out=tmp_path / "a.html").texts
