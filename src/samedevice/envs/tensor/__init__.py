"""Vector environments of torch tensors. The only part of `envs` that loads torch."""
