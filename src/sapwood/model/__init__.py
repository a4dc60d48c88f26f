"""The model on the token tree: attention, log-probs and the sampler.

`policy.py` holds the model that is trained. `network.py` runs it over a prefix tree of tokens, with the
attention of `attention.py` and the output layer of `head.py`. The learner calls `Network.logprobs`, and
the sampler (`sampler.py`, `tree_decoder.py`) keeps its KV cache on the same kind of tree (`cache.py`).
`token_sampling.py` draws each token from the logits.
"""
