"""Predicting a program's GPU memory. docs/memory.md explains the model.

Importing this package does not load torch. Neither do `options`, `cards`, `sizes`, `allocator`,
`workspaces`, `usage`, `text`, `page` and `fitting`.
"""
