"""What stands in for the CUDA runtime and the libraries around it."""
