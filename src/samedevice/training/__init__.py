"""The one training loop, and what surrounds it: collection, evaluation, logs and checkpoints."""
