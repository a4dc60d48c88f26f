"""The two losses that most methods use. Each gives a value for every sampled token, to be minimised.

They call only the methods of tensors, so that a recipe can be checked without importing torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from sapwood.config.pieces import Needs, Options, piece
from sapwood.learn.objective import Tokens, weighted_log_likelihood

if TYPE_CHECKING:
    from torch import Tensor


class ClipOptions(Options):
    dual_clip: Annotated[float, Field(gt=1)] | None = Field(
        default=None, description="For A < 0, the loss is at most this value times -A."
    )


@piece("loss", "clip", needs=Needs(own_samples=True, tokenwise=True))
def clipped(tokens: Tokens, *, clip: float, clip_high: float | None, options: ClipOptions) -> Tensor:
    """PPO's clipped surrogate."""
    losses = clipped_surrogate(tokens.log_ratios.exp(), tokens.advantages, clip, clip_high)
    if options.dual_clip is None:
        return losses
    # With a negative advantage, the surrogate has no bound as the ratio grows. The dual clip gives it one.
    bounded = losses.minimum(-options.dual_clip * tokens.advantages)
    return losses.where(tokens.advantages >= 0, bounded)


# It corrects nothing: a supervised loss simply has no use for importance weights.
@piece("loss", "likelihood", needs=Needs(tokenwise=True, corrects_off_policy=True))
def likelihood(tokens: Tokens) -> Tensor:
    """The supervised loss, with each token weighted by its advantage."""
    return weighted_log_likelihood(tokens)


def clipped_surrogate(ratios: Tensor, advantages: Tensor, clip: float, clip_high: float | None) -> Tensor:
    clipped_ratios = ratios.clamp(*clip_range(clip, clip_high))
    return -(ratios * advantages).minimum(clipped_ratios * advantages)


def clip_range(clip: float, clip_high: float | None) -> tuple[float, float]:
    return 1 - clip, 1 + (clip_high or clip)
