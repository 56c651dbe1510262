"""Compiled steps for the built-in MLPs on the CPU, equal to what autograd gives.

At these sizes PyTorch spends more on each call than on its arithmetic. `accelerate.fused` gives
the kernels views of the modules' own weights. Importing any module here loads numba.
"""
