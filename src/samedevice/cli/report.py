"""`samedevice report DIR...`."""

from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from samedevice.cli.flags import Parser, whole_number
from samedevice.errors import OptionError, RunError, require_extra, warn

DESCRIPTION = """\
Compare the runs and tuning runs in or under the folders. Runs that differ only in their seed are
one experiment. The ending of --out says what is written: a page (.html), a figure (.pdf, .svg or
.png) or a table (.csv or .tex)."""

EXAMPLES = """\
  samedevice report runs/pole
  samedevice report runs/ppo runs/dqn --out compared.html
  samedevice report runs --out curves.pdf --against time --smooth 0.05
  samedevice report runs --out results.tex --episodes 200"""

PAGES, FIGURES, TABLES = ("html", "htm"), ("pdf", "svg", "png"), ("csv", "tex")
AXES = {"steps": "steps", "time": "seconds", "seconds": "seconds"}
USED_BY = {"metric": FIGURES, "episodes": PAGES + TABLES}
USED_BY |= dict.fromkeys(("against", "smooth"), PAGES + FIGURES)


def main(argv: list[str]) -> int:
    parser = Parser("report", DESCRIPTION, EXAMPLES, "DIR... [options]")
    add = parser.add_argument
    add("runs", nargs="+", metavar="DIR", help="A run, or a folder of runs.")
    add("--out", metavar="FILE", help="[report.html, in DIR if there is one, else here]")
    add("--against", choices=AXES, type=str.lower, help="What curves go against. [steps]")
    add("--smooth", type=float, metavar="F", help="Average over this share of a run. [0]")
    add("--metric", metavar="NAME", help="A figure's column of progress.csv. [mean_return]")
    add("--episodes", type=whole_number, metavar="N", help="For each final agent. [by length]")
    add("--trust-code", action="store_true", help="Run the environments that the runs name.")
    add("--no-baseline", action="store_true", help="Play no episodes of random legal actions.")
    flags = parser.read(argv)
    folders = [folder for each in flags["runs"] for folder in _matching(Path(each).expanduser())]
    out = Path(flags.get("out", folders[0] if len(folders) == 1 else ".")).expanduser()
    if out.is_dir() or "out" not in flags or flags["out"].endswith(("/", "\\")):
        out /= "report.html"
    kind = out.suffix.lower().removeprefix(".")
    _check(flags, out, kind)

    from samedevice.storage.files import write_whole, writing

    content = _content(folders, flags, kind or PAGES[0])
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        write_whole(out, content)
    print(f"Wrote {out}")
    return 0


def _check(flags: dict[str, Any], out: Path, kind: str) -> None:
    if kind not in ("", *PAGES, *FIGURES, *TABLES):
        endings = ", ".join(f".{each}" for each in (PAGES[0], *FIGURES, *TABLES))
        raise OptionError(f"--out cannot end in .{kind}. It takes {endings}.")
    for name, kinds in USED_BY.items():
        if name in flags and (kind or PAGES[0]) not in kinds:
            raise OptionError(f"--{name} has no effect on {out.name}.")
    if not 0 <= flags.get("smooth", 0) <= 1 or flags.get("episodes", 0) < 0:
        raise OptionError("--smooth takes a share from 0 to 1, and --episodes a count from 0.")
    if kind in FIGURES:
        require_extra("figures", "a figure", "matplotlib")
    if out.exists() and kind not in PAGES and not _is_a_report(out):
        raise RunError(f"{out} exists, and is no report. Choose another --out.")


def _is_a_report(path: Path) -> bool:
    """Or empty. A paper, or a run's own progress.csv, has the same endings."""
    from samedevice.report.figure import CREATOR
    from samedevice.report.tables import CSV_START, LATEX_START

    try:
        data = path.read_bytes() if path.is_file() else b"?"
    except OSError:
        return False
    if path.suffix.lower()[1:] in FIGURES:
        return not data or CREATOR.encode() in data
    return not data or data.startswith((CSV_START.encode(), LATEX_START.encode()))


def _content(folders: list[Path], flags: dict[str, Any], kind: str) -> str | bytes:
    from samedevice.report import curves, figure, page, results, runs, scores, tables

    found, trust_code = runs.find(folders), "trust_code" in flags
    if not found.groups and kind not in PAGES:
        raise RunError("a search is shown on the page alone. For its best run, give DIR/best.")
    axis = curves.Axis(AXES[flags.get("against", "steps")], flags.get("smooth", 0.0))
    measure = partial(scores.random_return, trust_code=trust_code)
    baseline = (lambda env: "it was turned off.") if "no_baseline" in flags else measure
    if kind in FIGURES:
        metric = flags.get("metric", "mean_return")
        return figure.draw(found.groups, found.left_out, baseline, metric, axis, kind)
    score = partial(scores.final_score, episodes=flags.get("episodes"), trust_code=trust_code)
    scored = results.scored(found.groups, score)
    for note in (note for each in scored for note in each.notes()):
        warn(note)
    if kind in PAGES:
        return page.render(found, scored, baseline, axis)
    return (tables.as_spreadsheet if kind == "csv" else tables.as_latex)(scored, found.left_out)


def _matching(pattern: Path) -> list[Path]:
    """Windows' shells leave wildcards to the program."""
    found = [] if pattern.exists() else sorted(map(Path, glob(str(pattern))))
    return [path for path in found if path.is_dir()] or [pattern]
