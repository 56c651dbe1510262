"""Replacements for the CUDA runtime and the libraries around it."""
