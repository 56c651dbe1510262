"""Each algorithm is its options, named optimizers and a loss."""
