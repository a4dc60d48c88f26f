"""Finished rollouts that wait for their step, while the weights that sampled them grow old."""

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

DropReason = Literal["stale", "overdue", "unscored"]

WORRYING_SHARE = 1 / 3  # of episodes that come too late
STEPS_TO_JUDGE = 4  # after the first that could drop any


@dataclass(frozen=True)
class RolloutBatch:
    """The rollouts of a step, or of one of its tasks."""

    episodes: list[Episode]  # all that were played
    groups: list[Group]  # what the plan kept of them
    metrics: Metrics = field(default_factory=dict)
    seconds: float = 0.0  # that the step waited for them


class RolloutBuffer:
    """Holds batches for up to `bound` steps. Only steps that changed the weights count towards their age."""

    def __init__(self, bound: int) -> None:
        self.bound = bound
        self._versions: list[int] = []  # of the weights at the start of each such step
        self._ready: list[RolloutBatch] = []
        self._dropped: Counter[DropReason] = Counter()  # episodes, since the last step
        self._late_episodes = 0
        self._taken_episodes = 0
        self._has_warned = False

    def __len__(self) -> int:
        return len(self._ready)

    def age(self, version: int) -> int:
        """Return how many steps have changed the weights since they had this version."""
        return len(self._versions) - bisect.bisect_right(self._versions, version)

    def advance(self, version: int) -> None:
        """Note the weights that the next step starts from, and drop what is too old for them."""
        if not self._versions or self._versions[-1] != version:
            self._versions.append(version)
        waiting = self._ready
        self._ready = []
        for batch in waiting:
            self.put(batch)

    def put(self, batch: RolloutBatch) -> None:
        if self._age_of(batch) > self.bound:
            self.drop("stale", len(batch.episodes))
        else:
            self._ready.append(batch)

    def drop(self, reason: DropReason, episodes: int) -> None:
        self._dropped[reason] += episodes
        if reason != "unscored":
            self._late_episodes += episodes

    @property
    def about_to_expire(self) -> int:
        """The number of batches that will be too old for the next step."""
        return sum(self._age_of(batch) == self.bound for batch in self._ready)

    def take(self, count: int) -> RolloutBatch:
        """Join `count` batches into one. The oldest go first, as they would expire first."""
        self._ready.sort(key=self._age_of, reverse=True)
        taken = self._ready[:count]
        del self._ready[:count]
        episodes = [episode for batch in taken for episode in batch.episodes]
        groups = [group for batch in taken for group in batch.groups]

        ages = [self.age(version) for version in _token_versions(episodes)] or [0]
        metrics: Metrics = {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
        for reason in get_args(DropReason):
            metrics[f"dropped/{reason}"] = self._dropped.pop(reason, 0)
        self._taken_episodes += len(episodes)
        self._warn_of_waste()
        return RolloutBatch(episodes, groups, metrics)

    def _age_of(self, batch: RolloutBatch) -> int:
        """Return the age of its oldest sampled token."""
        oldest = min(_token_versions(batch.episodes), default=None)
        return 0 if oldest is None else self.age(oldest)

    def _warn_of_waste(self) -> None:
        if self._has_warned or len(self._versions) <= self.bound + STEPS_TO_JUDGE:
            return
        share = self._late_episodes / (self._late_episodes + self._taken_episodes)
        if share > WORRYING_SHARE:
            self._has_warned = True
            log.warning(
                "%.0f%% of episodes are dropped as older than algorithm.staleness=%d, so training sees "
                "mostly the quick ones. Raise it.",
                100 * share,
                self.bound,
            )


def _token_versions(episodes: Sequence[Episode]) -> Iterator[int]:
    """Yield the version of the weights that drew each sampled token."""
    for episode in episodes:
        if episode.kind == "demonstration":
            continue
        for turn in episode.turns:
            for version, logprob in zip(turn.versions, turn.sampler_logprobs, strict=True):
                if logprob is not None:
                    yield version
