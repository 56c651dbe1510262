"""What CUDA's kernels do otherwise than the CPU's, for some sizes, layouts and values.

Importing a module here registers its functions.
"""
