"""Several learners, each with a shard of the weights (FSDP2).

The training process is rank 0, and the only one that knows of episodes or losses. The others are handed
rows and give log-probs, and then are handed the loss's gradient at each.
"""
