"""Credited episodes to weighted rows, and those to the updates of a step."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.config.algorithms import Aggregation
from sapwood.core.episode import Credited, Row


@dataclass(frozen=True, eq=False)
class WeightedRow:
    row: Row
    advantages: Sequence[float]  # of its sampled tokens
    weight: float  # each such token's share of the whole update's loss
    episode: int = 0
    group: int = 0
    sampled: bool = True  # by the model, as against a demonstration


def weighted_rows(
    batch: Sequence[Credited], aggregation: Aggregation = "token_mean", max_sampled_tokens: int = 0
) -> list[WeightedRow]:
    """Denominators come from the whole update, and from episodes, not rows: no split can change the loss."""
    counted = [(entry, count) for entry in batch if (count := entry.episode.sampled_tokens)]
    total, groups = sum(count for _, count in counted), dict[str, int]()
    weighted = []
    for number, (entry, count) in enumerate(counted):
        denominator = {
            "token_mean": total,
            "sequence_mean": len(counted) * count,
            "constant": len(counted) * max_sampled_tokens,
        }[aggregation]
        episode, advantages = entry.episode, iter(entry.token_advantages)
        group = groups.setdefault(episode.group_id, len(groups))
        sampled = episode.kind != "demonstration"
        for row in episode.rows():
            if own := list(itertools.islice(advantages, len(row.sampled))):
                weighted.append(WeightedRow(row, own, 1 / denominator, number, group, sampled))
    return weighted


def minibatches(batch: Sequence[Credited], count: int, rng: random.Random) -> list[list[Credited]]:
    """Whole groups, so that what is compared, and shares its tokens, stays together."""
    ids = list(dict.fromkeys(entry.episode.group_id for entry in batch))
    places = {group: place % count for place, group in enumerate(rng.sample(ids, len(ids)))}
    return [[entry for entry in batch if places[entry.episode.group_id] == place] for place in range(count)]
