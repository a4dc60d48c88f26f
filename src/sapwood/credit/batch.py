"""Absolute Zero's: each reward against all of its role in the batch. One episode of a task is enough."""

from collections.abc import Iterator, Sequence

from sapwood.core.episode import Credited, Group
from sapwood.core.players import role_of
from sapwood.credit.baselines import centre_within


def batch(groups: Sequence[Group], *, divide_by_std: bool, per_role: bool) -> Iterator[Credited]:
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [reward for group in groups for reward in group.rewards]
    keys = [role_of(episode) if per_role else "" for episode in episodes]
    return map(Credited, episodes, centre_within(keys, rewards, divide_by_std=divide_by_std))
