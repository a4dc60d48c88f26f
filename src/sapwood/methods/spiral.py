"""SPIRAL: in self-play, a game's reward minus a running mean for that game and role."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sapwood.algorithms import Needs, piece
from sapwood.algorithms.baselines import moving_average
from sapwood.core.episode import Credited, Group
from sapwood.core.players import role_of


@piece("credit", "spiral", needs=Needs(own_samples=True))
@dataclass
class RoleBaselines:
    """The roles of a game differ in what they can expect, as the first to move often has an edge."""

    baselines: dict[str, float] = field(default_factory=dict)

    def __call__(
        self, groups: Sequence[Group], *, baseline_decay: float, per_role: bool
    ) -> Iterator[Credited]:
        for group in groups:
            for episode, reward in zip(group.episodes, group.rewards, strict=True):
                role = role_of(episode) if per_role else ""
                key = f"{episode.env}/{role}"
                baseline = self.baselines.get(key, 0.0)
                self.baselines[key] = moving_average(baseline, reward, baseline_decay)
                yield Credited(episode, reward - baseline)
