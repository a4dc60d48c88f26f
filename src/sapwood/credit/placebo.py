"""Shuffled rewards: the control that shows whether a gain comes from the reward at all."""

import random
from collections.abc import Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Group, Score


def with_shuffled_rewards(groups: Sequence[Group], rng: random.Random) -> list[Group]:
    """Scores change hands among the batch's episodes, and all that can earn a turn credit among its turns."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores: list[Score | None] = [episode.score for episode in episodes]
    turns = [turn for episode in episodes for turn in episode.turns]
    rng.shuffle(scores)
    rng.shuffle(turns)

    def shuffled(episode: Episode) -> Episode:
        donors = [(turn, turns.pop()) for turn in episode.turns]
        changed = (replace(turn, shaping=d.shaping, status=d.status, weight=d.weight) for turn, d in donors)
        return replace(episode, score=scores.pop(), turns=tuple(changed))

    return [Group(group.id, tuple(map(shuffled, group.episodes))) for group in groups]
