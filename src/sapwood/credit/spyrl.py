"""SpyRL: votes against their group, and performances against a running mean for their role."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from sapwood.core.episode import Credited, Group
from sapwood.core.players import role_of
from sapwood.credit.baselines import centre
from sapwood.tasks.spy import DETECTOR


@dataclass
class SpyRl:
    baselines: dict[str, float] = field(default_factory=dict)

    def __call__(
        self, groups: Sequence[Group], *, baseline_decay: float, per_role: bool
    ) -> Iterator[Credited]:
        performed: dict[str, list[float]] = {}
        for group in groups:
            scored = list(zip(group.episodes, group.rewards, strict=True))
            votes = [(episode, reward) for episode, reward in scored if role_of(episode) == DETECTOR]
            advantages = centre([reward for _, reward in votes], divide_by_std=True)
            yield from map(Credited, (episode for episode, _ in votes), advantages)
            for episode, reward in scored:
                if (role := role_of(episode)) != DETECTOR:
                    performed.setdefault(role, []).append(reward)
                    yield Credited(episode, reward - self.baselines.get(role, 0.0) * per_role)
        for role, rewards in performed.items():
            mean = fmean(rewards)
            self.baselines[role] = mean + baseline_decay * (self.baselines.get(role, 0.0) - mean)
