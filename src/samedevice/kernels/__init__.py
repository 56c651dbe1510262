"""Compiled steps for the built-in MLPs on the CPU, equal to what autograd gives.

At these sizes PyTorch spends more on each call than on its arithmetic. The arrays here are views of
the same weights, so nothing else needs to know which path was taken. Importing any module but
`arrays` loads numba.
"""
