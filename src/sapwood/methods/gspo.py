"""GSPO: one importance ratio for a whole episode, the geometric mean of its tokens' ratios."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.losses import clipped_surrogate
from sapwood.learn.objective import Tokens, sum_within

if TYPE_CHECKING:
    from torch import Tensor

MAX_SEQUENCE_LOG_RATIO = 10.0


@piece("loss", "gspo", needs=Needs(own_samples=True))
def gspo(tokens: Tokens, *, clip: float, clip_high: float | None) -> Tensor:
    log_ratios = tokens.log_ratios.detach()
    lengths = sum_within(log_ratios.new_ones(len(log_ratios)), tokens.episodes)
    episode_log_ratios = (sum_within(log_ratios, tokens.episodes) / lengths).clamp(max=MAX_SEQUENCE_LOG_RATIO)
    # This is zero, and carries each token's own gradient, so tokens may differ in their advantages.
    gradient = tokens.learner_logprobs - tokens.learner_logprobs.detach()
    ratios = (episode_log_ratios + gradient).exp()
    return clipped_surrogate(ratios, tokens.advantages, clip, clip_high)


# A mean of log-ratios stays much nearer to 0 than a token's does, hence the narrow range.
GSPO = Preset("gspo", loss=gspo, clip=3e-4, clip_high=4e-4, aggregation="sequence_mean", minibatches=2)
