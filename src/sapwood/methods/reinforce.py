"""REINFORCE: a turn's return minus a running mean. One episode of a task is enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.algorithms import Needs, Preset, piece
from sapwood.algorithms.baselines import discounted, moving_average
from sapwood.core.episode import Credited, Group


@piece("credit", "reinforce", needs=Needs(own_samples=True))
@dataclass
class Reinforce:
    baseline: float | None = None

    def __call__(self, groups: Sequence[Group], *, gamma: float, baseline_decay: float) -> list[Credited]:
        episodes = [episode for group in groups for episode in group.episodes]
        returns = [discounted(episode.turn_rewards, gamma) for episode in episodes]
        # The baseline comes from earlier batches alone. One that depended on these actions would be biased.
        baseline = self.baseline or 0.0
        mean = fmean(value for turn_returns in returns for value in turn_returns)
        self.baseline = mean if self.baseline is None else moving_average(baseline, mean, baseline_decay)
        return [
            Credited.by_turn(episode, [value - baseline for value in turn_returns])
            for episode, turn_returns in zip(episodes, returns, strict=True)
        ]


REINFORCE = Preset("reinforce", credit=Reinforce)
