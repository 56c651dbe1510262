"""One metric's curves as a figure for a paper, with a panel for each task."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from samedevice.errors import RunError, did_you_mean
from samedevice.report.curves import KEY, TITLES, Axis, Line, colour, is_in_sight, line_of
from samedevice.report.results import curve_notes, number
from samedevice.report.runs import Baseline, Group, by_task

CREATOR = "samedevice report"
COLUMNS, PANEL, NOTE_LINE = 3, (4.8, 3.3), 0.13
LETTERS_IN_A_PANEL = 100
# Names stay text, and journals refuse the default Type 3 fonts.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}
STYLE |= {"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def draw(
    groups: Sequence[Group],
    left_out: Sequence[str],
    baseline: Baseline,
    metric: str,
    axis: Axis,
    kind: str,
) -> bytes:
    """`kind` is "pdf", "svg" or "png"."""
    import matplotlib
    from matplotlib.figure import Figure

    logged = {name for group in groups for run in group.runs for name in run.columns}
    if metric not in logged and metric != "mean_return":
        raise RunError(f"no run has logged {metric!r:.80}.{did_you_mean(metric, logged)}")
    tasks = by_task(groups)
    columns, rows = min(len(tasks), COLUMNS), math.ceil(len(tasks) / COLUMNS)
    notes = [KEY] * any(len(group.runs) > 1 for group in groups)
    notes += [f"Smoothed over {axis.smoothing:.0%} of each run."] * bool(axis.smoothing)
    notes += [*(note for group in groups for note in curve_notes(group, metric)), *left_out]
    lines = [line for note in notes for line in textwrap.wrap(note, LETTERS_IN_A_PANEL * columns)]
    with matplotlib.rc_context(STYLE):
        size = columns * PANEL[0], rows * PANEL[1] + NOTE_LINE * len(lines)
        figure = Figure(size, dpi=200, layout="constrained")
        for index, own in enumerate(tasks, 1):
            panel = figure.add_subplot(rows, columns, index, title=own[0].env)
            panel.set(xlabel=axis.against.capitalize(), ylabel=TITLES.get(metric, metric))
            level = baseline(own[0].runs[0].manifest.env) if metric.endswith("_return") else ""
            _fill(panel, {g.name: (len(g.runs), line_of(g, metric, axis)) for g in own}, level)
        figure.supxlabel("\n".join(lines), x=0.01, ha="left", fontsize=6, color="0.35")
        metadata = {"Software" if kind == "png" else "Creator": CREATOR}
        figure.savefig(file := io.BytesIO(), format=kind, metadata=metadata)
    return file.getvalue()


def _fill(panel: Any, lines: dict[str, tuple[int, Line | None]], level: float | str) -> None:
    from matplotlib.ticker import EngFormatter

    keys = {}
    for name, (seeds, line) in lines.items():
        if line is None:
            keys[f"{name} (no data)"] = panel.plot([], [], " ")[0]
            continue
        style = {"color": colour(line.hue), "marker": "o" if len(line.x) == 1 else None}
        if line.is_whole is not None:
            panel.plot(line.x, line.y, "--", linewidth=1, **style)
        if line.band:
            panel.fill_between(line.whole[0], *line.band, color=style["color"], alpha=0.18, lw=0)
        keys[name + f" ({seeds} seeds)" * (seeds > 1)] = panel.plot(*line.whole, **style)[0]
    if not isinstance(level, str):
        drawn = [line for _, line in lines.values() if line]
        at = level if not drawn or is_in_sight(level, drawn) else math.nan
        keys[f"random actions: {number(level)}"] = panel.axhline(at, color="0.4", ls=":", lw=1)
    legend = panel.legend(keys.values(), ["key"] * len(keys), frameon=False, fontsize=8)
    for text, name in zip(legend.get_texts(), keys, strict=True):
        text.set_text(name)  # only now, since a legend skips a name that begins with _
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.set_xlim(left=0)
    panel.grid(alpha=0.25)
