"""Minibatches, replay and statistics for rollouts that stay on a GPU. Nothing here waits."""
