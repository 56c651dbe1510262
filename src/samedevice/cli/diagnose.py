"""`samedevice diagnose DIR`."""

import json
from dataclasses import asdict
from pathlib import Path

from samedevice.cli.flags import Parser

DESCRIPTION = """\
Say why a run fails: the cause, the evidence in its logs, and what to change.
The exit status is 1 if there is any, and 0 for a sound run."""

EXAMPLES = """\
  samedevice diagnose runs/pole"""


def main(argv: list[str]) -> int:
    parser = Parser("diagnose", DESCRIPTION, EXAMPLES, "DIR [--json]")
    parser.add_argument("run", metavar="DIR", help="The run's folder, or that of several seeds.")
    parser.add_argument("--json", action="store_true", help="Print a list for each run, as JSON.")
    flags = parser.read(argv)

    from samedevice.diagnosis import diagnose
    from samedevice.runs.folder import RunFolder

    seeds = [
        Path(flags["run"], each.name) for each in RunFolder(flags["run"]).seeds(warn_of_failed=True)
    ]
    found = {run: diagnose(run) for run in seeds or [flags["run"]]}
    if "json" in flags:
        print(json.dumps({str(run): [*map(asdict, own)] for run, own in found.items()}))
    else:
        for run, own in found.items():
            print(f"{run}:" if own else f"{run}: nothing is wrong in its logs.", *own, sep="\n")
    return int(any(found.values()))
