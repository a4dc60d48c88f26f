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
    gamma: float,
    lam: float,
    whiten: bool,
) -> list[Credited]:
    def rewards(episode: Episode) -> list[float]:
        shares = zip(episode.turns, progress[episode.id], strict=True)
        return [share + grounding * (turn.status == "ok") for turn, share in shares]

    rewarded = [(episode, rewards(episode)) for group in groups for episode in group.episodes]
    return estimate(rewarded, values, gamma, lam, whiten=whiten)
