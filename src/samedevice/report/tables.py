"""The comparison as a table for a spreadsheet, or for a paper."""

import re
from collections.abc import Sequence

from samedevice.report.results import METHOD, Result, number
from samedevice.report.statistics import Estimate
from samedevice.runs.tables import as_csv

CSV_START = "run,algorithm,env,seeds,"
LATEX_START = "% Written by samedevice report. It needs \\usepackage{booktabs}.\n"
FORMULA = re.compile(r"(^|;)(?=\s*[=+@-])")
IN_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {"[": "{[}", "*": "{*}", "\n": " "}
IN_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
ENDS = "", "_low", "_high"


def _rivals(results: Sequence[Result]) -> list[Result]:
    tasks = [each.group.task for each in results]
    return [each for each in results if tasks.count(each.group.task) > 1]


def as_spreadsheet(results: Sequence[Result], left_out: Sequence[str]) -> str:
    def text(words: str) -> str:
        return FORMULA.sub(r"\1'", words)

    rivals = _rivals(results)
    names = ["mean", "iqm", *(text(f"beats_{each.group.name}") for each in rivals)]
    header = [*CSV_START.split(",")[:-1], "scored_seeds", "steps", "episodes"]
    rows: list[list[object]] = [[*header, *(k + end for k in names for end in ENDS), "notes"]]
    for result in results:
        group = result.group
        estimates = result.mean, result.interquartile_mean, *map(result.beats, rivals)
        numbers = (x for each in estimates for x in each or Estimate(None))
        row: list[object] = [*map(text, (group.name, group.algorithm, group.env))]
        row += len(group.runs), len(result.values), group.steps, result.episodes
        row += ("" if x is None else f"{x:.9g}" for x in numbers)
        rows.append([*row, text(" ".join([*result.notes(), *left_out]))])
    return as_csv(rows)


def as_latex(results: Sequence[Result], left_out: Sequence[str]) -> str:
    def text(words: str) -> str:
        return words.translate(str.maketrans(IN_LATEX))

    def maths(estimate: Estimate | None) -> str:
        if estimate is None:
            return "--"
        each = (number(x).replace(",", "{,}") for x in estimate if x is not None)
        value, *ends = (re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", x) for x in each)
        return f"${value}$" + f" {{\\scriptsize $[{', '.join(ends)}]$}}" * bool(ends)

    rivals = _rivals(results)
    header = ["Run", "Task", "Seeds", "Mean", "IQM"]
    header += (f"P(beats {text(each.group.name)})" for each in rivals)
    lines = [f"\\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}", "\\toprule"]
    lines += f"{' & '.join(header)} \\\\", "\\midrule"
    for result in results:
        group, count = result.group, len(result.values)
        seeds = f"{count}" + f" of {len(group.runs)}" * (count < len(group.runs))
        estimates = result.mean, result.interquartile_mean, *map(result.beats, rivals)
        cells = text(group.name), text(group.env), seeds, *map(maths, estimates)
        lines.append(f"{' & '.join(cells)} \\\\")
    notes = " ".join([METHOD, *(note for each in results for note in each.notes()), *left_out])
    lines += "\\bottomrule", "\\end{tabular}", "", f"{{\\footnotesize {text(notes)}\\par}}", ""
    return LATEX_START + "\n".join(lines)
