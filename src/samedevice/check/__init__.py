"""The checking wing: a simulated GPU, what it finds, and running a program on it."""
