"""Advantages to new weights: micro-batches, losses and the update."""
