"""Tree-GRPO's credit: a leaf against its own tree, plus against all the leaves of its task."""

from collections.abc import Iterator, Sequence

from sapwood.config.algorithms import Singleton
from sapwood.core.episode import Credited, Group
from sapwood.credit.baselines import centre, centre_within


def tree(groups: Sequence[Group], *, divide_by_std: bool, singleton: Singleton) -> Iterator[Credited]:
    for group in groups:
        roots = [episode.branch.root if episode.branch else episode.id for episode in group.episodes]
        within = centre_within(roots, group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        across = centre(group.rewards, divide_by_std=divide_by_std, singleton=singleton)
        yield from map(Credited, group.episodes, map(sum, zip(within, across, strict=True)))
