"""The loop and what it stands on: weights, the optimiser, ranks, checkpoints and evaluation."""
