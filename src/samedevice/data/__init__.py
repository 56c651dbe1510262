"""Rollouts, minibatches, replay and running statistics."""
