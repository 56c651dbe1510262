"""A simulated GPU: real values computed on the CPU, under CUDA's rules about devices.

docs/simulator.md explains the mechanism. Importing this package does not load torch.
"""

from samedevice.check.simulator.session import Simulation, simulate

__all__ = ["Simulation", "simulate"]
