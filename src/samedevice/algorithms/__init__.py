"""Each algorithm is its options and its update. Losses and returns are pure functions."""
