"""Running named measurements from the command line, and holding each against its limits."""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    most: float = math.inf
    least: float = -math.inf


def apart(function, *arguments):
    """Call in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(*measurements):
    """Each yields figures. A miss makes the exit status 1."""
    by_name, missed = {each.__name__: each for each in measurements}, False
    for name in sys.argv[1:] or by_name:
        for what, value, most, least in (Figure(*each) for each in by_name[name]()):
            is_met = least <= value <= most
            limit = f"at most {most:g}" if most < math.inf else f"at least {least:g}"
            verdict = f" ({limit}) {'met' if is_met else 'MISSED'}"
            print(f"{what}: {value:.4g}{verdict * (most != -least)}", flush=True)
            missed |= not is_met
    sys.exit(missed)
