"""The log-probs of tokens that were drawn among a few allowed ones, or under a grammar's mask."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sapwood.core.sampling import TokenMask
from sapwood.model.hardware import tensor_on
from sapwood.model.head import Head, OwnLogits


def logprobs_under_masks(
    head: Head | OwnLogits,
    masks: Sequence[TokenMask | None],
    allowed: Sequence[Sequence[int]],
    hidden: Tensor,
    state_index: Tensor,
    tokens: Sequence[int],
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Score the tokens that were drawn under a grammar's mask apart from the others, and merge them."""
    device = hidden.device
    states = state_index.tolist()
    masked = {index: (states[index], mask) for index, mask in enumerate(masks) if mask}
    others = [index for index in range(len(tokens)) if index not in masked]

    # Rows that share a state may have different masks there, so the head runs once for each pair.
    pairs: dict[tuple[int, TokenMask], int] = {}
    pair_index = [pairs.setdefault(pair, len(pairs)) for pair in masked.values()]
    logprobs, entropy = head.masked_logprobs(
        hidden[tensor_on(device, [state for state, _ in pairs])],
        [mask for _, mask in pairs],
        tensor_on(device, pair_index),
        tensor_on(device, [tokens[index] for index in masked]),
        temperature,
    )
    if not others:
        return logprobs, entropy

    needed, other_index = state_index[tensor_on(device, others)].unique(return_inverse=True)
    other_allowed = [allowed[index] for index in others]
    other_tokens = [tokens[index] for index in others]
    other_logprobs, other_entropy = logprobs_among(
        head, other_allowed, hidden[needed], other_index, other_tokens, temperature
    )
    order = tensor_on(device, [*masked, *others]).argsort()
    return torch.cat([logprobs, other_logprobs])[order], torch.cat([entropy, other_entropy])[order]


def logprobs_among(
    head: Head | OwnLogits,
    allowed: Sequence[Sequence[int]],
    hidden: Tensor,
    state_index: Tensor,
    tokens: Sequence[int],
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Renormalise log-probs and entropies over each position's `allowed` tokens, as the sampler did."""
    device = hidden.device
    if not any(allowed):
        return head.logprobs(hidden, state_index, tensor_on(device, tokens), temperature)
    # One call of the head scores the sampled tokens, and after them every allowed one.
    sampled = len(tokens)
    counts = tensor_on(device, [len(choices) for choices in allowed])  # [sampled], 0 where any token may come
    all_tokens = tensor_on(device, np.concatenate([tokens, *filter(len, allowed)], dtype=np.int64))
    all_index = torch.cat([state_index, state_index.repeat_interleave(counts)])
    logprobs, entropy = head.logprobs(hidden, all_index, all_tokens, temperature)

    # The log of the probability that the allowed tokens have together. It is 0 where any may come.
    is_constrained = counts > 0
    choices = logprobs[sampled:]
    owners = torch.repeat_interleave(counts)  # of each choice
    zeros = logprobs.new_zeros(sampled)
    peaks = zeros.scatter_reduce(0, owners, choices.detach(), "amax", include_self=False)
    masses = zeros.index_add(0, owners, (choices - peaks[owners]).exp())
    log_mass = peaks + masses.where(is_constrained, 1).log()

    probabilities = (choices - log_mass[owners]).detach().exp()
    constrained_entropy = zeros.index_add(0, owners, torch.special.entr(probabilities))
    return logprobs[:sampled] - log_mass, constrained_entropy.where(is_constrained, entropy[:sampled])
