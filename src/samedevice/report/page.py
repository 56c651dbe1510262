"""The report's sections: a comparison, each environment's curves, tuning runs and options."""

import json
from collections.abc import Callable, Sequence
from importlib.resources import files
from statistics import fmean
from typing import Any

import numpy as np

from samedevice.config.search import LOG
from samedevice.diagnosis import diagnose
from samedevice.errors import RunError
from samedevice.report.charts import Markup, figure, legend, plot, table, tag
from samedevice.report.curves import KEY, TITLES, Axis, Line, line_of
from samedevice.report.results import METHOD, Result, curve_notes, number, shown
from samedevice.report.runs import Baseline, Found, Group, by_task
from samedevice.report.statistics import Estimate
from samedevice.runs.trial_history import Round, TrialHistory

RANDOM = "random legal actions"
COUNTERS = {
    "steps",
    "iteration",
    "episodes",
    "seconds",
    "first_constant_input",
    "first_clipped_input",
}
LEADING = ("mean_return", "eval_return", "elo", "mean_length", "steps_per_second")
MOST_CHARTS = 60
WIDE = (1100, 320)
# The page runs and loads nothing, whatever a name in it may hold.
POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(found: Found, results: Sequence[Result], baseline: Baseline, axis: Axis) -> str:
    groups, tunings = found.groups, found.tunings
    body = [
        tag("h1", "samedevice report"),
        [_comparison(results, found.left_out), _diagnoses(groups)] if groups else None,
        [_environment([results[g.index] for g in own], baseline, axis) for own in by_task(groups)],
        [_tuning(name, each, _level(baseline(each.env))) for name, each in tunings.items()],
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


def _comparison(results: Sequence[Result], left_out: Sequence[str]) -> Markup:
    def of_seeds(estimate: Estimate | None, count: int, group: Group) -> str:
        return shown(estimate) + f" ({count} of {len(group.runs)} seeds)" * (
            count < len(group.runs)
        )

    def logged(group: Group, metric: str, pick: Callable[[np.ndarray], Any]) -> str:
        values = [float(pick(y)) for _, y in (run.curve(metric) for run in group.runs) if len(y)]
        return of_seeds(Estimate(fmean(values)) if values else None, len(values), group)

    def row(result: Result) -> list[Any]:
        group = result.group
        return [
            legend(group.name, group.index),
            f"{group.algorithm.upper()} on {group.env}",
            ", ".join(run.seed for run in group.runs),
            f"{group.steps:,}",
            of_seeds(result.mean, len(result.values), group),
            shown(result.interquartile_mean),
            f"{result.episodes:,}",
            logged(group, "mean_return", lambda y: y[-1]),
            logged(group, "steps_per_second", np.median),
        ]

    header = "Run", "Task", "Seeds", "Steps", "Final return", "Its IQM", "Episodes a seed"
    notes = [n for r in results for n in (*r.notes(), *curve_notes(r.group, "mean_return"))]
    return tag(
        "section",
        table([*header, "Last return", "Steps a second"], map(row, results)),
        tag("p", METHOD, " The last return is the training's. ", KEY, class_="note"),
        tag("ul", [tag("li", note) for note in dict.fromkeys([*notes, *left_out])]),
    )


def _improvements(results: Sequence[Result]) -> list[Markup]:
    if len(scored := [each for each in results if each.values]) < 2:
        return []
    keys = [legend(each.group.name, each.group.index) for each in scored]
    rows = (
        [key, *(shown(a.beats(b)) for b in scored)] for key, a in zip(keys, scored, strict=True)
    )
    heading = "Probability that a run of the row beats a run of the column"
    return [tag("h3", heading), table(["", *keys], rows)]


def _diagnoses(groups: Sequence[Group]) -> Markup:
    rows, silent = [], []
    for group, run in ((each, run) for each in groups for run in each.runs):
        name = legend(f"{group.name}, seed {run.seed}", group.index)
        try:
            rows += [[name, each.kind, each.message, each.help] for each in diagnose(run.path)]
        except RunError:
            silent.append(name)
    return tag(
        "section",
        tag("h2", "Diagnosis"),
        table(["Run", "Cause", "Evidence", "What to change"], rows) if rows else None,
        None if rows else tag("p", "Nothing is wrong in the logs that there are."),
        tag("p", "These have none to read: ", silent, class_="note") if silent else None,
    )


def _environment(results: Sequence[Result], baseline: Baseline, axis: Axis) -> Markup:
    groups = [result.group for result in results]

    def chart(metric: str, **style: Any) -> Markup | None:
        if not (lines := [line for group in groups if (line := line_of(group, metric, axis))]):
            return None
        title = TITLES.get(metric, metric) + f", by {axis.against}" * ("size" in style)
        return figure(title, plot(title, lines, **style), is_wide="size" in style)

    def charts(heading: str, metrics: list[str]) -> list[Markup | None]:
        shown = [each for each in map(chart, metrics[:MOST_CHARTS]) if each]
        more = f"{len(metrics) - MOST_CHARTS} more are in progress.csv."
        note = tag("p", more, class_="note") if len(metrics) > MOST_CHARTS else None
        return [tag("h3", heading), tag("div", shown, class_="charts"), note] if shown else []

    level = _level(random_return := baseline(groups[0].runs[0].manifest.env))
    learning = [
        chart("mean_return", level=level, size=WIDE),
        chart("eval_return", level=level),
        *map(chart, LEADING[2:]),
    ]
    logged = dict.fromkeys(name for group in groups for run in group.runs for name in run.columns)
    others = [name for name in logged if name not in (*COUNTERS, *LEADING)]
    infos = [name for name in others if name.startswith(("info/", "info_mean/", "stats/"))]
    games = [name for name in others if name.startswith(("return/", "lesson/"))]
    return tag(
        "section",
        tag("h2", groups[0].env),
        tag("p", [legend(group.name, group.index) for group in groups]),
        None if level else tag("p", f"No baseline of {RANDOM}: {random_return}", class_="note"),
        None if any(learning) else tag("p", "Nothing is logged. Train with out= to get logs."),
        tag("div", learning, class_="charts"),
        _improvements(results),
        charts("Teams' returns, and lessons", games),
        charts("From the environment's info", infos),
        charts("Losses and settings", [name for name in others if name not in infos + games]),
    )


def _options(groups: list[Group]) -> Markup:
    each = [group.runs[0].options for group in groups]
    rows = [
        [name, *(_as_text(options.get(name, "")) for options in each)]
        for name in dict.fromkeys(name for options in each for name in options)
    ]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = table(["Option", "Value"], [row[:2] for row in rows if row not in differing])
    header = ["Option", *(legend(group.name, index) for index, group in enumerate(groups))]
    return tag(
        "section",
        tag("h2", "Options"),
        table(header, differing) if differing else None,
        tag("details", tag("summary", "In every run"), shared, open=None if differing else ""),
    )


def _tuning(name: str, history: TrialHistory, level: tuple[str, float] | None) -> Markup:
    search, trials = history.search, range(history.search.population)
    summary = (
        f"{history.algorithm.upper()} on {history.env.name}: {search.population} trials, scheduler "
        f"{search.scheduler}, {len(history.exploits)} exploits."
    )
    if history.best_return is not None:
        summary += f" Trial {history.best_trial} is the best, at {number(history.best_return)}."
    charts = [
        _score_chart(history, level),
        *(_option_chart(history, each.key) for each in history.space),
    ]
    best, names = history.best_trial or 0, [each.name for each in history.space]
    rows = [
        [
            record.round,
            legend(f"trial {record.trial}", record.trial),
            f"{record.steps:,}",
            _shown(record.score),
        ]
        + [_shown(record.options.get(name)) for name in names]
        for record in history.schedule(best)
    ]
    return tag(
        "section",
        tag("h2", f"Tuning: {name}"),
        tag("p", summary, " A dashed line leads from a donor to the trial that took its weights."),
        tag("p", [legend(f"trial {trial}", trial) for trial in trials]),
        tag("div", charts, class_="charts"),
        tag("h3", f"Lineage and schedule of trial {best}"),
        table(["Round", "Trained by", "Steps", "Return", *names], rows),
    )


def _score_chart(history: TrialHistory, level: tuple[str, float] | None) -> Markup | None:
    scored = {(r.trial, r.round): r for r in history.rounds if r.score is not None}
    pieces: dict[int, list[list[Round]]] = {}
    links = []
    for record in scored.values():
        own, donor = (
            pieces.setdefault(record.trial, []),
            scored.get((record.parent, record.round - 1)),
        )
        if not own or record.parent != record.trial:
            own.append([])
        own[-1].append(record)
        if donor and record.parent != record.trial:
            links.append(_line(f"trial {donor.trial} to trial {record.trial}", [donor, record]))
    lines = [_line(f"trial {trial}", part) for trial, own in pieces.items() for part in own]
    if not lines:
        return None
    svg = plot("Return by trial", lines, links=links, level=level, size=WIDE)
    return figure("Return in each round", svg, is_wide=True)


def _line(name: str, rounds: list[Round]) -> Line:
    x, y = np.array([(record.steps, record.score) for record in rounds], float).T
    return Line(name, rounds[-1].trial, x, y)


def _option_chart(history: TrialHistory, searched: str) -> Markup | None:
    """An option holds from the end of one round to the end of the next."""
    lines = []
    for trial in range(history.search.population):
        own = [record for record in history.rounds if record.trial == trial]
        values = [record.config.get(searched) for record in own]
        if own and all(isinstance(value, int | float) for value in values):
            x = np.repeat([0, *(record.steps for record in own)], 2)[1:-1]
            lines.append(Line(f"trial {trial}", trial, x, np.repeat(np.array(values, float), 2)))
    name = searched.removeprefix(LOG)
    return figure(name, plot(name, lines, is_log=name != searched)) if lines else None


def _shown(value: object) -> str:
    return number(value) if isinstance(value, float) else "-" if value is None else str(value)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
