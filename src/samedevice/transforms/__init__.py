"""What revises rollouts or replayed rewards, or adds a loss, for any algorithm."""
