"""Running a program on the simulator and reporting what it found."""

from samedevice.checker.job import run_simulated

__all__ = ["run_simulated"]
