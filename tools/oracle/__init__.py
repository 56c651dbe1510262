"""PyTorch's own verdicts on misplaced tensors, against which the simulator is tested."""
