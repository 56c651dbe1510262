"""Delivering a report: to the terminal, to GitHub Actions and to a JSON file."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from samedevice.check.findings import Finding, Report
from samedevice.check.findings.causes import Cause
from samedevice.check.findings.render import github_annotations, render_report

_NOT_SIMULATED = "The CPU computed the values: a GPU's rounding, speed and memory were not checked."


def plain_finding(cause: Cause, message: str) -> Finding:
    return Finding(cause.kind, message, help=cause.remedy, cause=cause.explanation)


def noting_unused_gpu(report: Report) -> Report:
    if report.gpu_operators or report.findings:
        return report
    return report.with_warning(plain_finding(Cause.GPU_UNUSED, "nothing ran on a GPU"))


def print_report(report: Report, *, transfers: bool = False, simulated: bool = True) -> None:
    """On standard error, which leaves standard output to the program."""
    colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.name != "nt"
    sys.stdout.flush()
    print("\n" + render_report(report, transfers=transfers, colour=colour), file=sys.stderr)
    if simulated and report.gpu_operators and not report.findings:
        print(_NOT_SIMULATED, file=sys.stderr)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        for annotation in github_annotations(report):
            print(annotation, file=sys.stderr)


def write_json(report: Report, path: Path) -> None:
    path.write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
