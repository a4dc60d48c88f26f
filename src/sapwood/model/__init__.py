"""The model on the token tree: attention, log-probs and the sampler."""
