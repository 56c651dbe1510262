"""The part of the page about a tuning run."""

import numpy as np

from samedevice.config.search import LOG
from samedevice.report.charts import Line, figure, key, plot
from samedevice.report.markup import Markup, number, table, tag
from samedevice.runs.trial_history import Ledger, Round

WIDE = (1100, 320)


def tuning_section(name: str, ledger: Ledger, level: tuple[str, float] | None) -> Markup:
    search, trials = ledger.search, range(ledger.search.population)
    summary = (
        f"{ledger.algorithm.upper()} on {ledger.env.name}: {search.population} trials, scheduler "
        f"{search.scheduler}, {len(ledger.exploits)} exploits."
    )
    if ledger.best_return is not None:
        summary += f" Trial {ledger.best_trial} is the best, at {number(ledger.best_return)}."
    charts = [_scores(ledger, level), *(_values(ledger, each.key) for each in ledger.space)]
    best, names = ledger.best_trial or 0, [each.name for each in ledger.space]
    rows = [
        [done.round, key(f"trial {done.trial}", done.trial), f"{done.steps:,}", _shown(done.score)]
        + [_shown(done.options.get(name)) for name in names]
        for done in ledger.schedule(best)
    ]
    return tag(
        "section",
        tag("h2", f"Tuning: {name}"),
        tag("p", summary, " A dashed line leads from a donor to the trial that took its weights."),
        tag("p", [key(f"trial {trial}", trial) for trial in trials]),
        tag("div", charts, class_="charts"),
        tag("h3", f"Lineage and schedule of trial {best}"),
        table(["Round", "Trained by", "Steps", "Return", *names], rows),
    )


def _scores(ledger: Ledger, level: tuple[str, float] | None) -> Markup | None:
    scored = {(r.trial, r.round): r for r in ledger.rounds if r.score is not None}
    pieces: dict[int, list[list[Round]]] = {}
    links = []
    for done in scored.values():
        own, donor = pieces.setdefault(done.trial, []), scored.get((done.parent, done.round - 1))
        if not own or done.parent != done.trial:
            own.append([])
        own[-1].append(done)
        if donor and done.parent != done.trial:
            links.append(_line(f"trial {donor.trial} to trial {done.trial}", [donor, done]))
    lines = [_line(f"trial {trial}", part) for trial, own in pieces.items() for part in own]
    if not lines:
        return None
    svg = plot("Return by trial", lines, links=links, level=level, size=WIDE)
    return figure("Return in each round", svg, is_wide=True)


def _line(name: str, rounds: list[Round]) -> Line:
    x, y = np.array([(done.steps, done.score) for done in rounds], float).T
    return Line(name, rounds[-1].trial, x, y)


def _values(ledger: Ledger, searched: str) -> Markup | None:
    """An option holds from the end of one round to the end of the next."""
    lines = []
    for trial in range(ledger.search.population):
        own = [done for done in ledger.rounds if done.trial == trial]
        values = [done.config.get(searched) for done in own]
        if own and all(isinstance(value, int | float) for value in values):
            x = np.repeat([0, *(done.steps for done in own)], 2)[1:-1]
            lines.append(Line(f"trial {trial}", trial, x, np.repeat(np.array(values, float), 2)))
    name = searched.removeprefix(LOG)
    return figure(name, plot(name, lines, is_log=name != searched)) if lines else None


def _shown(value: object) -> str:
    return number(value) if isinstance(value, float) else "-" if value is None else str(value)
