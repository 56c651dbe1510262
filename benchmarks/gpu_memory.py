"""The errors of the predicted GPU memory, against what an H200 did.

    python benchmarks/gpu_memory.py [allocator] [operators] [programs] [caps]

`allocator` replays the card's own requests, and `operators` runs the probes that the rules were
fitted to. `programs` and `caps` run unmodified programs under `samedevice check --gpu h200
--no-values`, without and with a limit. They need transformers, peft and Stable-Baselines3.
"""

import argparse
import gzip
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

import samedevice as sd
from samedevice.check.memory.allocator import Allocator

RECORD = Path(__file__).parents[1] / "tests" / "cases" / "memory"
RUNS = [json.loads(line) for line in (RECORD / "memory.jsonl").read_text().splitlines()]


def traces() -> dict[str, list[list]]:
    return json.loads(gzip.decompress((RECORD / "traces.json.gz").read_bytes()))


def replays_exactly(run: dict, trace: list[list]) -> bool:
    """Given the driver's addresses: every block at the same place, and the same statistics."""
    addresses = (address for action, address, *_ in trace if action == "segment_alloc")
    allocator, blocks = Allocator(run["cap_bytes"], addresses), {}
    for action, address, size, stream in trace:
        if action == "alloc":
            blocks[address] = allocator.allocate(size, stream)
            if blocks[address] is None or blocks[address].address != address:
                return False
        elif action == "free":
            allocator.free(blocks.pop(address))
        elif action == "segment_free" and not run["cap"]:  # cuDNN's benchmark empties the cache
            allocator.empty_cache()
        elif action == "oom" and allocator.allocate(size, stream) is not None:
            return False
    stats = allocator.stats()
    peaks = {k: stats[f"{k}_bytes"]["all"]["peak"] for k in ("allocated", "requested", "reserved")}
    counts = stats["num_alloc_retries"], stats["num_ooms"]
    return peaks == {k: run[f"max_{k}"] for k in peaks} and counts == (run["retries"], run["ooms"])


def operator_errors(every: int = 1) -> dict[str, list[float]]:
    """For each family of probes, the errors of the peak in forward and in backward passes."""
    lines = gzip.decompress((RECORD / "operators.jsonl.gz").read_bytes()).splitlines()
    recorder, errors = runpy.run_path(str(RECORD / "record_operators.py")), defaultdict(list)
    with sd.simulate(gpu="h200", values=False):
        probes = zip(recorder["cases"](), map(json.loads, lines), strict=True)
        for number, ((build, arguments), real) in enumerate(probes):
            # The first ones open the libraries, whose workspaces then stay.
            if "error" in real or (number % every and real["op"] != "first_use"):
                continue
            recorder["probe"](predicted := {}, *build(*arguments))
            for phase in {"forward", "backward"} & set(real):
                ours, theirs = (
                    row[phase]["kept"] + row[phase]["scratch"] for row in (predicted, real)
                )
                if theirs >= 2**20:
                    errors[real["op"]].append(ours / theirs - 1)
    return errors


def check(run: dict) -> tuple[dict, float, int]:
    """The report, and the CPU seconds and the largest RAM of `check` with the program."""
    limit = ["--gpu-memory", str(run["cap_bytes"])] if run["cap"] else []
    with tempfile.TemporaryDirectory() as folder:
        report, program = Path(folder, "report.json"), RECORD / "programs" / f"{run['program']}.py"
        options = ["--gpu", "h200", *limit, "--no-values", "--json", report, program]
        command = [sys.executable, "-m", "samedevice", "check", *options]
        before, ram = sum(os.times()[2:4]), 0
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        with psutil.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = process, *process.children()
                    ram = max(ram, sum(member.memory_info().rss for member in family))
                time.sleep(0.05)
        return json.loads(report.read_text()), sum(os.times()[2:4]) - before, ram


def summary(errors: list[float]) -> str:
    sizes = [abs(error) for error in errors]
    within = ", ".join(
        f"{sum(s <= bound for s in sizes)} within {bound:.0%}" for bound in (0.01, 0.05, 0.1)
    )
    median, worst = statistics.median(sizes), max(errors, key=abs)
    return f"median {median:.2%}, worst {worst:+.2%}; of {len(sizes)}, {within}"


def allocator() -> None:
    recorded = traces()
    exact = [run for run in RUNS if replays_exactly(run, recorded[run["run"]])]
    blocks = sum(event[0] == "alloc" for run in exact for event in recorded[run["run"]])
    print(f"allocator: {len(exact)} of {len(RUNS)} traces exact, with {blocks:,} blocks")


def operators() -> None:
    errors = operator_errors()
    for family, found in errors.items():
        print(f"{family:14} {summary(found)}")
    print("operators:", summary([error for found in errors.values() for error in found]))


def programs() -> None:
    errors = defaultdict(list)
    for run in (run for run in RUNS if not run["cap"]):
        report, seconds, ram = check(run)
        if report["findings"]:
            sys.exit(f"{run['run']} failed: {report['findings'][0]['message']}")
        row = f"{run['run']:24} {run['max_allocated'] / 1e9:6.2f} GB"
        for kind in ("allocated", "reserved"):
            error = report["memory"]["cuda:0"][f"peak_{kind}"] / run[f"max_{kind}"] - 1
            errors[kind].append(error)
            errors[f"{kind}, big programs"] += [error] * run["run"].startswith("big_")
            row += f"  {kind} {error:+7.2%}"
        print(f"{row}  host {seconds:4.1f} s, {ram / 1e9:.2f} GB", flush=True)
    for name, found in errors.items():
        print(f"peak {name}: {summary(found)}")


def caps() -> None:
    verdicts, lines = [], []
    for run in (run for run in RUNS if run["cap"]):
        findings = check(run)[0]["findings"]
        ours = f"{findings[0]['kind']} at {findings[0]['at']['line']}" if findings else "fits"
        theirs = f"out-of-memory at {run['lines'][-1]}" if run["status"] == "oom" else "fits"
        verdicts.append(ours.split()[0] == theirs.split()[0])
        lines += [ours == theirs] * (run["status"] == "oom")
        print(
            f"{run['run']:30} {theirs:22} {'' if ours == theirs else f'predicted: {ours}'}",
            flush=True,
        )
    print(f"caps: {sum(verdicts)} of {len(verdicts)} verdicts, {sum(lines)} of {len(lines)} lines")


def main() -> None:
    parts = {part.__name__: part for part in (allocator, operators, programs, caps)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part named {', '.join(unknown)}")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
