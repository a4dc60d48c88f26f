"""SignBalance: a success counts the same however rare it is, so a lucky guess gets no extra weight."""

from collections.abc import Iterator, Sequence

from sapwood.core.episode import Credited, Group


def signbalance(groups: Sequence[Group]) -> Iterator[Credited]:
    for group in groups:
        right = sum(episode.solved for episode in group.episodes)
        wrong = len(group.episodes) - right
        for episode in group.episodes:
            yield Credited(episode, 0.0 if not wrong else 1.0 if episode.solved else -right / wrong)
