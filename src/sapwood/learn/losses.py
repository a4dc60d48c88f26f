"""Losses per sampled token, to be minimised. Weighting and summing them is the learner's job."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of a micro-batch, end to end. A shared token is here once for each episode."""

    learner_logprobs: Tensor
    behaviour_logprobs: Tensor  # under the weights that sampled them
    advantages: Tensor


Loss = Callable[[Tokens], Tensor]


def clipped_surrogate(tokens: Tokens, *, clip: float) -> Tensor:
    ratio = (tokens.learner_logprobs - tokens.behaviour_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    return -torch.minimum(ratio * tokens.advantages, ratio.clamp(1 - clip, 1 + clip) * tokens.advantages)


def likelihood(tokens: Tokens) -> Tensor:
    return -tokens.learner_logprobs * tokens.advantages


def kl_k3(learner_logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    gap = (reference_logprobs - learner_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (gap.expm1() - gap).clamp(max=MAX_KL)
