"""SPIRAL: a game's reward, less a running mean for that game and seat."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sapwood.core.episode import Credited, Group
from sapwood.core.players import role_of


@dataclass
class Spiral:
    baselines: dict[str, float] = field(default_factory=dict)

    def __call__(
        self, groups: Sequence[Group], *, baseline_decay: float, per_role: bool
    ) -> Iterator[Credited]:
        for group in groups:
            for episode, reward in zip(group.episodes, group.rewards, strict=True):
                key = f"{episode.env}/{role_of(episode) if per_role else ''}"
                baseline = self.baselines.get(key, 0.0)
                self.baselines[key] = reward + baseline_decay * (baseline - reward)
                yield Credited(episode, reward - baseline)
