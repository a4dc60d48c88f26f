"""What a search goes by: success, or where no reward function judges correctness, the total reward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from sapwood.core.episode import Episode
from sapwood.runs.archive import Scores
from sapwood.stats.gate import Measure, floor_of


@dataclass(frozen=True)
class Tries:
    by_task: list[list[float]]  # empty for a task that an outage cost all of them
    measure: Measure

    @property
    def means(self) -> Scores:
        return [fmean(tries) if tries else None for tries in self.by_task]

    @property
    def known_means(self) -> list[float]:
        return [fmean(tries) for tries in self.by_task if tries]

    @property
    def means_or_floor(self) -> list[float]:
        floor = floor_of(self.known_means)
        return [floor if mean is None else mean for mean in self.means]


def measure_of(episodes: Iterable[Episode]) -> Measure:
    lacks_success = any(episode.score and episode.success is None for episode in episodes)
    return "reward" if lacks_success else "success"


def outcomes_of(episodes: Iterable[Episode]) -> list[float]:
    return [episode.score.outcome for episode in episodes if episode.score]


def mean_outcome(episodes: Iterable[Episode]) -> float:
    return fmean(outcomes_of(episodes) or [0.0])


def rate_among(episodes: Iterable[Episode], everyone: Sequence[Episode]) -> float:
    """From 0 to 1: their success, or where their mean lies between the lowest reward and the highest."""
    mean = mean_outcome(episodes)
    if measure_of(everyone) == "success":
        return mean
    lowest, highest = min(outcomes_of(everyone)), max(outcomes_of(everyone))
    return max(0.0, min(1.0, (mean - lowest) / (highest - lowest))) if highest > lowest else 0.0
