"""This process's memory."""

import re
import sys
from pathlib import Path

import psutil


def current_mib():
    return psutil.Process().memory_info().rss / 2**20


def peak_mib():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    if sys.platform == "linux":  # where getrusage's peak is inherited from the parent process
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20
