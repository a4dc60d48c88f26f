"""RLOO: an episode's baseline is the mean reward of the others in its group."""

from collections.abc import Iterator, Sequence

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.baselines import normalise
from sapwood.algorithms.options import Singleton
from sapwood.core.episode import Credited, Group


@piece("credit", "rloo", needs=Needs(compares_episodes=True, own_samples=True))
def rloo(groups: Sequence[Group], *, singleton: Singleton) -> Iterator[Credited]:
    for group in groups:
        size = len(group.episodes)
        normalised = normalise(group.rewards, divide_by_std=False, singleton=singleton)
        for episode, difference in zip(group.episodes, normalised, strict=True):
            # R - mean(others) equals (R - mean(all)) * n / (n - 1).
            yield Credited(episode, difference * size / max(1, size - 1))


RLOO = Preset("rloo", credit=rloo)
