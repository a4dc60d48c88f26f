"""Which of a step's episodes are learnt from."""

import random
from collections import Counter
from collections.abc import Sequence

from sapwood.algorithms.method import Method
from sapwood.algorithms.placebo import with_shuffled_rewards
from sapwood.config.algorithms import AlgorithmSettings
from sapwood.core.episode import Credited, Episode, Group
from sapwood.core.players import groups_for_credit
from sapwood.learn.learner import UpdateStats


def trainable_groups(groups: Sequence[Group], settings: AlgorithmSettings, rng: random.Random) -> list[Group]:
    """Return the groups as an advantage estimator gets them: scored, and with one agent in each episode."""
    scored = [
        Group(group.id, tuple(episode for episode in group.episodes if _is_trainable(episode, settings)))
        for group in groups
    ]
    by_player = groups_for_credit(scored, per_role=settings.per_role)
    if settings.shuffle_rewards:
        return with_shuffled_rewards(by_player, rng)
    return by_player


def is_dropped_as_truncated(episode: Episode, settings: AlgorithmSettings) -> bool:
    return episode.truncated and settings.truncated == "drop"


def has_too_few_scores(
    episodes: Sequence[Episode], credited: Sequence[Credited], stats: UpdateStats, method: Method
) -> bool:
    """Return whether it was for want of scores, after an outage, that nothing was learnt."""
    has_updated_policy = bool(stats.grad_norms)
    has_updated_critic = bool(method.critics and credited)
    if has_updated_policy or has_updated_critic or all(episode.score for episode in episodes):
        return False
    # A group that had two scores and merely tied is a result, and would tie again.
    sizes = Counter(episode.group_id for episode in episodes if _is_trainable(episode, method.settings))
    return max(sizes.values(), default=0) < 2


def _is_trainable(episode: Episode, settings: AlgorithmSettings) -> bool:
    return episode.score is not None and not is_dropped_as_truncated(episode, settings)
