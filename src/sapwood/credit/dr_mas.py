"""Dr. MAS: each turn scores its player's reward, against all the turns of its role on that task."""

from collections.abc import Iterator, Sequence

from sapwood.config.algorithms import Singleton
from sapwood.core.episode import Credited, Group
from sapwood.credit.baselines import centre, handed_back


def dr_mas(
    groups: Sequence[Group], *, divide_by_std: bool, singleton: Singleton, invalid_penalty: float
) -> Iterator[Credited]:
    for group in groups:  # of one role, unless `per_role` is off
        rewards = [
            reward - invalid_penalty * turn.is_bad
            for episode, reward in zip(group.episodes, group.rewards, strict=True)
            for turn in episode.turns
        ]
        yield from handed_back(
            group.episodes, centre(rewards, divide_by_std=divide_by_std, singleton=singleton)
        )
