"""The critic, and generalised advantage estimation (GAE).

Time advances only over sampled tokens. An observation is part of the next state, and is not discounted.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sapwood.algorithms.baselines import discounted
from sapwood.algorithms.extras import Estimator, explained_variance
from sapwood.core.episode import Credited, Episode
from sapwood.core.metrics import Estimates, Metrics

if TYPE_CHECKING:
    from torch import Tensor

WHITENING_EPSILON = 1e-8


class Critic(Estimator):
    """The value function: the return to expect before each sampled token."""

    def fit(self, credited: Sequence[Credited], estimates: Estimates) -> Metrics:
        episodes = [entry.episode for entry in credited]
        old_values = [value for episode in episodes for value in estimates[episode.id]]
        targets = [target for entry in credited for target in _targets(entry)]

        def loss(values: Tensor, indices: Sequence[int]) -> Tensor:
            losses = value_losses(
                values,
                old_values=values.new_tensor([old_values[index] for index in indices]),
                targets=values.new_tensor([targets[index] for index in indices]),
                clip=self.model.settings.clip,
            )
            return losses.sum() / len(targets)

        return {
            "critic/loss": self.model.fit(episodes, self.positions, loss, tokenwise=True),
            "critic/explained_variance": explained_variance(old_values, targets),
        }


def _targets(entry: Credited) -> Sequence[float]:
    return entry.returns or [entry.episode.reward or 0.0] * entry.episode.sampled_tokens


def value_losses(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """PPO's clipped value loss, which gives no gain for moving further than `clip` within a step."""
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    return (values - targets).square().maximum((clipped_values - targets).square()) / 2


def credit_by_gae(
    episodes: Sequence[Episode],
    turn_rewards: Sequence[Sequence[float]],
    values: Estimates,
    *,
    gamma: float,
    lam: float,
    whiten: bool,
) -> list[Credited]:
    """Estimate each sampled token's advantage from a reward for each turn and the critic's values."""
    advantages: list[Sequence[float]] = []
    returns = []
    for episode, rewards in zip(episodes, turn_rewards, strict=True):
        token_values = values[episode.id]
        errors = td_errors(token_rewards(episode, rewards), token_values, gamma)
        token_advantages = discounted(errors, gamma * lam)
        advantages.append(token_advantages)
        # The critic's targets come from the advantages before whitening, which changes their scale.
        returns.append([a + value for a, value in zip(token_advantages, token_values, strict=True)])
    if whiten:
        advantages = whitened(advantages)
    return list(map(Credited, episodes, advantages, returns))


def td_errors(rewards: Sequence[float], values: Sequence[float], gamma: float) -> list[float]:
    """Return the temporal-difference errors. The value after the last token is 0."""
    next_values = [*values[1:], 0.0]
    steps = zip(rewards, values, next_values, strict=False)  # with no token, `next_values` still has one
    return [reward + gamma * next_value - value for reward, value, next_value in steps]


def token_rewards(episode: Episode, turn_rewards: Sequence[float]) -> list[float]:
    """Put each turn's reward on the last token that was sampled by then. On any other it would be lost."""
    if not episode.sampled_tokens:
        return []
    rewards = [0.0] * episode.sampled_tokens
    turn_ends = itertools.accumulate(turn.sampled_tokens for turn in episode.turns)
    for end, reward in zip(turn_ends, turn_rewards, strict=True):
        rewards[max(0, end - 1)] += reward
    return rewards


def whitened(advantages: Sequence[Sequence[float]]) -> list[Sequence[float]]:
    """Scale the advantages of all the episodes' tokens together, to mean 0 and variance 1."""
    flat = [value for episode in advantages for value in episode]
    if len(flat) < 2:
        return list(advantages)
    mean = statistics.fmean(flat)
    variance = math.fsum((value - mean) ** 2 for value in flat) / (len(flat) - 1)
    scale = math.sqrt(variance + WHITENING_EPSILON)
    return [[(value - mean) / scale for value in episode] for episode in advantages]
