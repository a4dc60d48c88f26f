"""CISPO: the importance ratio is clipped as a constant weight, so no token loses its gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.losses import clip_range
from sapwood.learn.objective import Tokens, weighted_log_likelihood

if TYPE_CHECKING:
    from torch import Tensor


@piece("loss", "cispo", needs=Needs(own_samples=True, tokenwise=True))
def cispo(tokens: Tokens, *, clip: float, clip_high: float | None) -> Tensor:
    ratios = tokens.log_ratios.detach().exp()
    weights = ratios.clamp(*clip_range(clip, clip_high))
    return weights * weighted_log_likelihood(tokens)


# With clip=1 the lower bound is 0, so only large ratios are clipped.
CISPO = Preset("cispo", loss=cispo, clip=1.0, clip_high=0.2, minibatches=2)
