"""Finished play that waits for its step, while the weights that sampled it grow old."""

import bisect
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, get_args

from sapwood.core.episode import Episode, Group
from sapwood.core.metrics import Metrics

log = logging.getLogger(__name__)

Reason = Literal["stale", "overdue", "unscored"]

WORRYING_SHARE = 1 / 3
STEPS_TO_JUDGE = 4


@dataclass(frozen=True)
class RolloutBatch:
    """The play of a step, or of one of its tasks."""

    episodes: list[Episode]  # all that were played
    groups: list[Group]  # what the plan kept of them
    figures: Metrics = field(default_factory=dict)


class RolloutBuffer:
    """Age is counted in steps that changed the weights. Nothing older than `bound` comes out."""

    def __init__(self, bound: int) -> None:
        self.bound = bound
        self._versions: list[int] = []
        self._ready: list[RolloutBatch] = []
        self._dropped: Counter[Reason] = Counter()  # since the last step
        self._late = self._taken = 0
        self._warned = False

    def __len__(self) -> int:
        return len(self._ready)

    def age(self, version: int) -> int:
        return len(self._versions) - bisect.bisect_right(self._versions, version)

    def advance(self, version: int) -> None:
        """The next step will start from these weights."""
        if version not in self._versions[-1:]:
            self._versions.append(version)
        waiting, self._ready = self._ready, []
        for haul in waiting:
            self.put(haul)

    def put(self, haul: RolloutBatch) -> None:
        if self._age_of(haul) > self.bound:
            self.drop("stale", len(haul.episodes))
        else:
            self._ready.append(haul)

    def drop(self, reason: Reason, episodes: int) -> None:
        self._dropped[reason] += episodes
        self._late += episodes * (reason != "unscored")

    @property
    def last_chances(self) -> int:
        """How many will not keep for another step."""
        return sum(self._age_of(haul) == self.bound for haul in self._ready)

    def take(self, count: int) -> RolloutBatch:
        """The oldest first, as they may not keep."""
        self._ready.sort(key=self._age_of, reverse=True)
        taken, self._ready = self._ready[:count], self._ready[count:]
        episodes = [episode for haul in taken for episode in haul.episodes]
        ages = list(map(self.age, _versions(episodes))) or [0]
        figures: Metrics = {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
        figures |= {f"dropped/{reason}": self._dropped.pop(reason, 0) for reason in get_args(Reason)}
        self._taken += len(episodes)
        self._warn_of_waste()
        return RolloutBatch(episodes, [group for haul in taken for group in haul.groups], figures)

    def _age_of(self, haul: RolloutBatch) -> int:
        return self.age(min(_versions(haul.episodes), default=self._versions[-1] if self._versions else 0))

    def _warn_of_waste(self) -> None:
        share = self._late / (self._late + self._taken)
        if share > WORRYING_SHARE and len(self._versions) > self.bound + STEPS_TO_JUDGE and not self._warned:
            self._warned = True
            log.warning(
                "%.0f%% of episodes are dropped as older than algorithm.staleness=%d, so training sees "
                "mostly the quick ones. Raise it.",
                100 * share,
                self.bound,
            )


def _versions(episodes: Sequence[Episode]) -> Iterator[int]:
    sampled = (episode for episode in episodes if episode.kind != "demonstration")
    for turn in (turn for episode in sampled for turn in episode.turns):
        drawn = zip(turn.versions, turn.sampler_logprobs, strict=True)
        yield from (version for version, logprob in drawn if logprob is not None)
