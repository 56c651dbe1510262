"""Putting the page together."""

import json
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from samedevice.envs.stored import StoredEnv
from samedevice.report.charts import figure, key, over_seeds, plot
from samedevice.report.lineage import WIDE, tuning_section
from samedevice.report.markup import Markup, number, table, tag
from samedevice.report.runs import Group
from samedevice.runs.trial_history import Ledger

Baseline = Callable[[StoredEnv], float | str]
"""Gives the mean return of random legal actions, or why there is none."""

RANDOM = "random legal actions"
COUNTERS = {"steps", "iteration", "episodes", "seconds"}
LEADING = ("mean_return", "eval_return", "mean_length", "steps_per_second")
TITLES = {
    "eval_return": "Return in evaluations (greedy)",
    "mean_length": "Episode length",
    "steps_per_second": "Speed (steps a second)",
}
MOST_CHARTS = 60
# The page runs and loads nothing, whatever a name in it may hold.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(groups: list[Group], tunings: dict[str, Ledger], baseline: Baseline) -> str:
    by_env: dict[str, list[tuple[int, Group]]] = {}
    for index, group in enumerate(groups):
        by_env.setdefault(group.runs[0].task, []).append((index, group))
    body = [
        tag("h1", "samedevice report"),
        _comparison(groups) if groups else None,
        [_environment(own, baseline(own[0][1].runs[0].manifest.env)) for own in by_env.values()],
        [tuning_section(name, each, _level(baseline(each.env))) for name, each in tunings.items()],
        _options(groups) if groups else None,
    ]
    head = [
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">'),
        Markup(f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'),
        tag("title", ", ".join([*(group.name for group in groups), *tunings])),
        tag("style", Markup(files(__package__).joinpath("page.css").read_text("utf-8"))),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")


def _level(random_return: float | str) -> tuple[str, float] | None:
    return None if isinstance(random_return, str) else (RANDOM, random_return)


def _comparison(groups: list[Group]) -> Markup:
    def over_runs(group: Group, metric: str, pick: Callable[[np.ndarray], Any]) -> str:
        values = [float(pick(y)) for _, y in (run.curve(metric) for run in group.runs) if len(y)]
        if not values:
            return "-"
        span = f" ({number(min(values))} to {number(max(values))})" * (min(values) < max(values))
        return number(sum(values) / len(values)) + span

    rows = [
        [
            key(group.name, index),
            f"{group.runs[0].manifest.algorithm.upper()} on {group.runs[0].manifest.env.name}",
            ", ".join(str(run.manifest.options.get("seed")) for run in group.runs),
            f"{max(run.steps for run in group.runs):,}",
            over_runs(group, "mean_return", lambda y: y[-1]),
            over_runs(group, "eval_return", np.max),
            over_runs(group, "steps_per_second", np.median),
        ]
        for index, group in enumerate(groups)
    ]
    header = "Run", "Task", "Seeds", "Steps", "Last return", "Best evaluation", "Steps a second"
    note = "Lines and figures are means over seeds. Bands and brackets span the lowest and highest."
    return tag("section", table(header, rows), tag("p", note, class_="note"))


def _environment(groups: Sequence[tuple[int, Group]], random_return: float | str) -> Markup:
    def chart(metric: str, **style: Any) -> Markup | None:
        each = (over_seeds(g.name, i, [run.curve(metric) for run in g.runs]) for i, g in groups)
        if not (lines := [line for line in each if line]):
            return None
        title = style.pop("title", TITLES.get(metric, metric))
        return figure(title, plot(title, lines, **style), is_wide="size" in style)

    def charts(heading: str, metrics: list[str]) -> list[Markup | None]:
        shown = [each for each in map(chart, metrics[:MOST_CHARTS]) if each]
        more = f"{len(metrics) - MOST_CHARTS} more are in progress.csv."
        note = tag("p", more, class_="note") if len(metrics) > MOST_CHARTS else None
        return [tag("h3", heading), tag("div", shown, class_="charts"), note] if shown else []

    level, title = _level(random_return), "Return (last 100 training episodes), by steps"
    learning = [
        chart("mean_return", title=title, level=level, size=WIDE),
        chart("eval_return", level=level),
        *map(chart, LEADING[2:]),
    ]
    logged = dict.fromkeys(
        name for _, group in groups for run in group.runs for name in run.columns
    )
    others = [name for name in logged if name not in (*COUNTERS, *LEADING)]
    infos = [name for name in others if name.startswith(("info/", "info_mean/"))]
    return tag(
        "section",
        tag("h2", groups[0][1].runs[0].manifest.env.name),
        tag("p", [key(group.name, index) for index, group in groups]),
        None if level else tag("p", f"No baseline of {RANDOM}: {random_return}", class_="note"),
        None if any(learning) else tag("p", "Nothing is logged. Train with out= to get logs."),
        tag("div", learning, class_="charts"),
        charts("From the environment's info", infos),
        charts("Losses and settings", [name for name in others if name not in infos]),
    )


def _options(groups: list[Group]) -> Markup:
    each = [group.runs[0].options for group in groups]
    rows = [
        [name, *(_written(options.get(name, "")) for options in each)]
        for name in dict.fromkeys(name for options in each for name in options)
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = table(["Option", "Value"], [row[:2] for row in rows if row not in differing])
    header = ["Option", *(key(group.name, index) for index, group in enumerate(groups))]
    return tag(
        "section",
        tag("h2", "Options"),
        table(header, differing) if differing else None,
        tag("details", tag("summary", "In every run"), shared, open=None if differing else ""),
    )


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
