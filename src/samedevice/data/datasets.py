"""Laying a dataset out as the rollouts of N environments, to fill a replay buffer with."""

from collections.abc import Iterator

import numpy as np

from samedevice.data.rollout import Batch

STEPS_AT_ONCE = 2**14


def _steps(dataset: Batch, n_envs: int) -> np.ndarray:
    """[T + 1, N]: consecutive parts of it. The last goes on into the first, so all are as long."""
    length = -(-len(dataset.rewards) // n_envs)
    return (np.arange(length + 1)[:, None] + length * np.arange(n_envs)) % len(dataset.rewards)


def least_buffer_size(dataset: Batch, n_envs: int) -> int:
    """A truncation takes a further row."""
    steps = _steps(dataset, n_envs)
    return n_envs * (len(steps) + int(dataset.truncated[steps[:-1], 0].sum(0).max()))


def as_rollouts(dataset: Batch, n_envs: int, memory: tuple[int, ...] | None) -> Iterator[Batch]:
    """`dataset` is [T, 1, ...]. Memory starts from zeros, which replay's burn-in refreshes."""
    every, length = _steps(dataset, n_envs), max(STEPS_AT_ONCE // n_envs, 1)
    final_of = dataset.truncated[:, 0].cumsum() - 1
    for start in range(0, len(every) - 1, length):
        steps = (states := every[start : start + length + 1])[:-1]
        batch = Batch(
            {name: array[states, 0] for name, array in dataset.observations.items()},
            dataset.starts[states, 0],
            {name: array[steps, 0] for name, array in dataset.actions.items()},
            dataset.rewards[steps, 0],
            dataset.truncated[steps, 0],
        )
        finals = final_of[steps[batch.truncated]]
        batch.last_observations = {k: a[finals] for k, a in dataset.last_observations.items()}
        batch.memory = np.zeros((*steps.shape, *memory), np.float32) if memory else None
        if dataset.outcomes:
            batch.outcomes = [[dataset.outcomes[step][0] for step in row] for row in steps]
        yield batch
