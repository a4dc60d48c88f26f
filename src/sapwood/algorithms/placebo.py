"""Shuffled rewards: the control that shows whether a gain comes from the reward at all."""

import random
from collections.abc import Sequence
from dataclasses import replace

from sapwood.core.episode import Episode, Group, Score


def with_shuffled_rewards(groups: Sequence[Group], rng: random.Random) -> list[Group]:
    """Shuffle the scores among the batch's episodes, and all that can earn a turn credit among its turns."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores: list[Score | None] = [episode.score for episode in episodes]
    donors = [turn for episode in episodes for turn in episode.turns]
    rng.shuffle(scores)
    rng.shuffle(donors)

    def shuffled(episode: Episode) -> Episode:
        turns = []
        for turn in episode.turns:
            donor = donors.pop()
            turns.append(replace(turn, shaping=donor.shaping, status=donor.status, weight=donor.weight))
        return replace(episode, score=scores.pop(), turns=tuple(turns))

    return [Group(group.id, tuple(map(shuffled, group.episodes))) for group in groups]
