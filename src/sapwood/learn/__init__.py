"""Advantages to new weights: micro-batches, losses and the update.

`batches.py` gives each token its advantage and its weight in the loss. `learner.py` takes the optimiser
steps, over micro-batches from `packing.py`, with a loss from `objective.py`.
"""
