"""The report's page, also as a browser shows it, and videos."""

import os
import shutil
import subprocess
from functools import partial
from html.parser import HTMLParser

import av
import numpy as np
import pytest

import samedevice as sd
from samedevice.cli.main import main
from samedevice.report.charts import ticks
from samedevice.report.curves import over_seeds, smoothed
from samedevice.report.runs import find
from tests.support.envs import Counter, Faulty, Strict
from tests.support.training import ROOT, small

HOSTILE = "</title><script>document.title='run'</script><img src=x> & é"
QUICK = ["--steps=64", "--n-steps=8", "--n-envs=2", "--eval-every=32", "--eval-episodes=1"]
BROWSER = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def count_of(self, name, kind=None):
        return sum(tag == name and kind in (None, more.get("class")) for tag, more in self.tags)


def report(*arguments, out):
    assert main(["report", *map(str, arguments), "--out", str(out)]) == 0
    return Page(out.read_text("utf-8"))


def talkative():
    return Faulty(Counter(), lambda *result: (*result[:4], {HOSTILE: 1.0}))


@pytest.fixture
def hostile(tmp_path):
    small("PPO", talkative, out=tmp_path / "a & b's run").learn(64)
    return tmp_path


def test_a_band_is_drawn_where_every_seed_has_a_part():
    short, long = (np.array([1, 3]), np.array([0, 4])), (np.array([1, 2, 4]), np.array([2, 6, 8]))
    line = over_seeds("", 0, [short, long])
    np.testing.assert_allclose([line.x, line.y], [[1, 2, 3, 4], [1, 4, 5.5, 8]])
    # A resample of two seeds is one of them twice in half of the draws.
    np.testing.assert_allclose([line.whole[0], *line.band], [[1, 2, 3], [0, 2, 4], [2, 6, 7]])
    assert not over_seeds("", 0, [long, (np.empty(0), np.empty(0))]).is_whole.any()


def test_smoothing_averages_a_centred_window_and_keeps_the_ends():
    _, y = smoothed(np.arange(5.0), np.array([0, 3, 0, 6, 9]), 0.5)
    assert y.tolist() == [0, 1, 3, 5, 9]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (5, 5), (-3, 1e9), (1e-9, 3e-9), (499.9, 500)])
def test_a_few_ticks_span_any_range(low, high):
    found = ticks(low, high)
    assert 2 <= len(found) <= 8 and found[0] - 1e-12 <= low and high <= found[-1] * (1 + 1e-12)


def test_seeds_become_one_band_and_other_options_another_line(tmp_path):
    train = ["train", "ppo", "CartPole-v1", *QUICK, "--out"]
    assert main([*train, f"{tmp_path}/base", "--jobs=1", "--seeds", "0,1,", "2"]) == 0
    assert main([*train, f"{tmp_path}/far", "--gamma", "0.5"]) == 0
    assert sd.resume(tmp_path / "base/seed-2").options.seed == 2
    page = report(tmp_path, tmp_path / "far", "--episodes=2", out=tmp_path / "page.html")
    assert page.count_of("polygon", "band") == page.count_of("svg") > 8
    assert {"base", "far", "0, 1, 2", "gamma", "0.5", "value_loss"} <= set(page.texts)
    (level,) = {text for text in page.texts if text.startswith("random legal actions: ")}
    assert 18 < float(level.split()[-1]) < 26
    assert not [more for _, more in page.tags if {"src", "href"} & more.keys()]


def test_names_stay_text_and_code_is_not_run_without_trust(hostile):
    page = report(hostile, out=hostile / "page.html")
    assert f"info/{HOSTILE}" in page.texts and not page.count_of("script") + page.count_of("img")
    assert any("--trust-code" in text for text in page.texts)
    assert (
        "random legal actions: 3" in report(hostile, "--trust-code", out=hostile / "b.html").texts
    )


def test_a_tuning_run_shows_its_lineage(tmp_path):
    page = report(ROOT / "tests/tuning/stored/v1", "--no-baseline", out=tmp_path / "page.html")
    assert page.count_of("polyline", "link") == 2 and "trial 3 to trial 0" in page.texts


def test_a_folder_without_a_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "holds no run" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_draws_the_curves_and_runs_nothing(hostile):
    from PIL import Image

    report(hostile, out=hostile / "page.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1200,900"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [BROWSER, *(f"--{flag}" for flag in flags.split())]
    words += [f"--user-data-dir={hostile}/profile", f"--screenshot={hostile}/shot.png"]
    shown = subprocess.run(
        [*words, (hostile / "page.html").as_uri()], capture_output=True, timeout=120
    )
    page = Page(shown.stdout.decode())
    assert page.texts.count("a & b's run") > 2 and not page.count_of("script")
    pixels = np.asarray(Image.open(hostile / "shot.png").convert("RGB"))
    assert (pixels == (0, 0x72, 0xB2)).all(2).any(0).sum() > 400


@pytest.mark.parametrize("suffix", ["mp4", "GIF", "webm"])
@pytest.mark.slow
def test_a_video_has_a_frame_for_each_observation(tmp_path, suffix):
    agent = small("PPO", "CartPole-v1").agent
    result = sd.evaluate(agent, episodes=2, video=tmp_path / f"new/pole.{suffix}")
    assert result.returns == sd.evaluate(agent, episodes=2).returns
    with av.open(tmp_path / f"new/pole.{suffix}") as video:
        assert sum(1 for _ in video.decode()) == sum(result.returns) + 2


@pytest.mark.parametrize(("name", "message"), [("a.mp4", "cannot be filmed"), ("a.txt", "ends in")])
def test_what_cannot_be_filmed_is_refused_and_leaves_no_file(tmp_path, name, message):
    with pytest.raises(sd.SamedeviceError, match=message):
        sd.evaluate(small("PPO", partial(Counter, 3)).agent, video=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_other_tasks_and_repeated_seeds_are_not_averaged(tmp_path):
    for name, env, seed in (
        ("1", lambda: Counter(3), 0),
        ("2", lambda: Counter(4), 0),
        ("3", lambda: Strict(), 1),
    ):
        small("PPO", env, seed=seed, out=tmp_path / name).step()
    groups = find([tmp_path]).groups
    assert [(group.name, group.runs[0].steps) for group in groups] == [(n, 32) for n in "123"]
