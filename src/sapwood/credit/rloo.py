"""RLOO: an episode's baseline is the mean of the others in its group."""

from collections.abc import Iterator, Sequence

from sapwood.config.algorithms import Singleton
from sapwood.core.episode import Credited, Group
from sapwood.credit.baselines import centre


def rloo(groups: Sequence[Group], *, singleton: Singleton) -> Iterator[Credited]:
    for group in groups:
        size = len(group.episodes)
        centred = centre(group.rewards, divide_by_std=False, singleton=singleton)
        for episode, advantage in zip(group.episodes, centred, strict=True):
            yield Credited(episode, advantage * size / max(1, size - 1))
