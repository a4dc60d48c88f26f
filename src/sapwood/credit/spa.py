"""SPA: a model shares the final reward out among the turns, and PPO learns from those shares."""

from collections.abc import Sequence

from sapwood.core.episode import Credited, Episode, Group
from sapwood.credit.gae import Estimates, estimate


def spa(
    groups: Sequence[Group],
    *,
    progress: Estimates,
    values: Estimates,
    grounding: float,
    keep_residual: bool,
    gamma: float,
    lam: float,
    whiten: bool,
) -> list[Credited]:
    def rewards(episode: Episode) -> list[float]:
        shares = list(progress[episode.id])
        if keep_residual:  # or an estimator that knows nothing yet would be the only reward
            shares[-1] += (episode.reward or 0.0) - sum(shares)
        grounded = (turn.status == "ok" and turn.purpose == "action" for turn in episode.turns)
        return [share + grounding * is_so for share, is_so in zip(shares, grounded, strict=True)]

    rewarded = [(episode, rewards(episode)) for group in groups for episode in group.episodes]
    return estimate(rewarded, values, gamma, lam, whiten=whiten)
