"""What a search measures: success, or where no reward function judges correctness, the total reward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.core.episode import Episode
from sapwood.runs.archive import Scores
from sapwood.stats.gate import Measure, floor_of


@dataclass(frozen=True)
class TaskScores:
    """The outcome of each scored attempt at some tasks."""

    by_task: list[list[float]]  # empty for a task whose attempts were all lost to an outage
    measure: Measure

    @property
    def means(self) -> Scores:
        return [fmean(attempts) if attempts else None for attempts in self.by_task]

    @property
    def known_means(self) -> list[float]:
        return [fmean(attempts) for attempts in self.by_task if attempts]

    @property
    def means_or_floor(self) -> list[float]:
        floor = floor_of(self.known_means)
        return [floor if mean is None else mean for mean in self.means]


def measure_of(episodes: Iterable[Episode]) -> Measure:
    """Go by success, unless some scored episode has none."""
    lacks_success = any(episode.score and episode.success is None for episode in episodes)
    return "reward" if lacks_success else "success"


def outcomes_of(episodes: Iterable[Episode]) -> list[float]:
    return [episode.score.outcome for episode in episodes if episode.score]


def mean_outcome(episodes: Iterable[Episode]) -> float:
    """Return the mean outcome of the scored episodes, or 0 if there are none."""
    return fmean(outcomes_of(episodes) or [0.0])


def normalized_outcome(episodes: Iterable[Episode], all_episodes: Sequence[Episode]) -> float:
    """Return the mean outcome from 0 to 1. A reward is scaled from the lowest to the highest of them all."""
    mean = mean_outcome(episodes)
    if measure_of(all_episodes) == "success":
        return mean
    lowest = min(outcomes_of(all_episodes))
    highest = max(outcomes_of(all_episodes))
    if highest <= lowest:
        return 0.0
    scaled = (mean - lowest) / (highest - lowest)
    return max(0.0, min(1.0, scaled))
