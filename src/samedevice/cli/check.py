"""`samedevice check`: run a PyTorch program on a simulated GPU."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import sys
from pathlib import Path

from samedevice.check.output import print_report, write_json
from samedevice.check.program import check_program
from samedevice.check.simulator.recording.settings import validate_gpus

_DESCRIPTION = """\
Run an unmodified PyTorch program on a simulated GPU. It stops where CUDA would stop it, and the
report says which tensor strayed, where it came from and how to fix it."""

_EPILOG = """\
examples:
  samedevice check train.py --epochs 1
  samedevice check --keep-going --max-seconds 60 train.py
  samedevice check --gpus 2 --json report.json -m mypackage.train

Everything after the script or module goes to the program.
Exit status: 0 clean, 1 findings, 2 wrong usage; otherwise the program's own."""


def main(argv: list[str]) -> int:
    parser = _parser()
    try:
        options = parser.parse_args(argv)
        program = _python_arguments(parser, options)
        _check_options(parser, options)
    except SystemExit as stop:
        return int(stop.code or 0)
    outcome = check_program(
        program,
        gpus=options.gpus or 1,
        keep_going=options.keep_going,
        real=options.real,
        max_seconds=options.max_seconds,
    )
    if options.json:
        write_json(outcome.report, options.json)
    if outcome.timed_out:
        print(f"\nsamedevice: stopped after {options.max_seconds:g} s, as asked", file=sys.stderr)
    print_report(outcome.report, transfers=options.transfers, simulated=not options.real)
    return outcome.status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="samedevice check",
        usage="%(prog)s [options] (script.py | -m module) [arguments]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--gpus", type=int, metavar="N", help="how many GPUs to simulate (default: 1)")
    add("--keep-going", action="store_true", help="repair each fault, and list them all")
    add("--max-seconds", type=float, metavar="N", help="stop the program after N seconds")
    add("--transfers", action="store_true", help="rank lines by copies to and from the GPU")
    add("--json", type=Path, metavar="FILE", help="also write the report to FILE")
    add("--real", action="store_true", help="use this machine's GPU instead of a simulated one")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _python_arguments(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[str]:
    if options.module:
        package = options.module[0].partition(".")[0]
        if not (Path(package).is_dir() or Path(f"{package}.py").exists() or _is_installed(package)):
            parser.error(f"no module named {options.module[0]!r}")
        return ["-m", *options.module, *options.script]
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not script:
        parser.error("name a script, or a module after -m")
    if script[0] != "-" and not os.path.exists(script[0]):
        parser.error(f"can't open file {script[0]!r}: no such file")
    return script if script[0] == "-" or not script[0].startswith("-") else ["--", *script]


def _is_installed(package: str) -> bool:
    return bool(package) and (package in sys.modules or bool(importlib.util.find_spec(package)))


def _check_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.gpus is not None:
        try:
            validate_gpus(options.gpus)
        except ValueError as error:
            parser.error(f"--{error}")
    if options.max_seconds is not None and not 0 < options.max_seconds < math.inf:
        parser.error("--max-seconds must be a positive number")
    if options.real and (options.keep_going or options.gpus):
        parser.error("--keep-going and --gpus need the simulator, so they do not go with --real")
    if report := options.json:
        if report.is_dir() or not os.access(report if report.exists() else report.parent, os.W_OK):
            parser.error(f"--json cannot write to {str(report)!r}")
        if report.suffix == ".py":
            parser.error(f"--json would overwrite {str(report)!r}; name a file for the report")
