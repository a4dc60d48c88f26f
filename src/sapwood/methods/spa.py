"""SPA: a progress estimator shares the final reward out among the turns, and PPO learns from those shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field

from sapwood.algorithms import Estimator, Needs, Options, Preset, piece
from sapwood.algorithms.extras import explained_variance
from sapwood.algorithms.gae import Critic, credit_by_gae
from sapwood.config.base import NonNegative
from sapwood.core.episode import Credited, Episode, Group, Row
from sapwood.core.metrics import Estimates, Metrics

if TYPE_CHECKING:
    from torch import Tensor


class SpaOptions(Options):
    grounding: NonNegative = Field(
        default=0.05,
        description="The bonus for a valid action. It also rewards longer episodes, so watch "
        "`episodes/turns`.",
    )
    keep_residual: bool = Field(
        default=True, description="Whether the unexplained reward, R - Σc, is added to the last turn."
    )


class ProgressEstimator(Estimator):
    """Each turn's share of the reward, read at the end of its reply. The shares learn to add up to it."""

    def positions(self, row: Row) -> list[int]:
        return row.turn_ends

    def fit(self, credited: Sequence[Credited], estimates: Estimates) -> Metrics:
        episodes = [entry.episode for entry in credited]
        rewards = [episode.reward or 0.0 for episode in episodes]
        owners = [number for number, episode in enumerate(episodes) for _ in estimates[episode.id]]

        def loss(shares: Tensor, indices: Sequence[int]) -> Tensor:
            share_owners = shares.new_tensor([owners[index] for index in indices]).long()
            totals = shares.new_zeros(len(episodes)).index_add(0, share_owners, shares)
            return (totals - shares.new_tensor(rewards)).square().mean()

        old_totals = [sum(estimates[episode.id]) for episode in episodes]
        return {
            "progress/loss": self.model.fit(episodes, self.positions, loss, tokenwise=False),
            "progress/explained_variance": explained_variance(old_totals, rewards),
        }


@piece(
    "credit", "spa", needs=Needs(own_samples=True), extras={"values": Critic, "progress": ProgressEstimator}
)
def spa(
    groups: Sequence[Group],
    *,
    progress: Estimates,
    values: Estimates,
    gamma: float,
    lam: float,
    whiten: bool,
    options: SpaOptions,
) -> list[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [_turn_rewards(episode, progress[episode.id], options) for episode in episodes]
    return credit_by_gae(episodes, rewards, values, gamma=gamma, lam=lam, whiten=whiten)


def _turn_rewards(episode: Episode, shares: Sequence[float], options: SpaOptions) -> list[float]:
    rewards = list(shares)
    if options.keep_residual:  # or an estimator that knows nothing yet would be the only reward
        rewards[-1] += (episode.reward or 0.0) - sum(shares)
    for index, turn in enumerate(episode.turns):
        if turn.purpose == "action" and turn.status == "ok":
            rewards[index] += options.grounding
    return rewards


SPA = Preset("spa", credit=spa, lam=0.95, epochs=2)
