"""From Gymnasium environments to batches of NumPy arrays. Nothing here imports torch."""
