"""An outside agent's episode while it is open, and the group that it belongs to."""

import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sapwood.core.episode import Episode, Failure, Score
from sapwood.core.task import Task
from sapwood.proxy.recorder import RequestRecorder

MIN_REWARDS = 2  # in a group, for its episodes to be compared


class EpisodeKey(NamedTuple):
    """The agent's own names for a task and an episode, as its base URL has them."""

    task: str
    episode: str


@dataclass(eq=False)
class OpenGroup:
    """A group of one task that is still being collected."""

    id: str
    task: str
    size: int
    active_at: float  # when an episode last began or closed, by the clock of `Patience`
    joined: int = 0  # how many episodes have begun in it
    playing: list["OpenEpisode"] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # those that have closed
    is_closed: bool = False
    updated_at: float = field(default_factory=time.monotonic)  # when it was made or an episode last closed

    @property
    def missing(self) -> int:
        """How many more closed episodes it takes to be complete."""
        return self.size - len(self.episodes)

    @property
    def is_usable(self) -> bool:
        """Whether it has enough rewards to be trained on."""
        rewards = sum(episode.score is not None for episode in self.episodes)
        return rewards >= min(MIN_REWARDS, self.size)


@dataclass(eq=False)
class OpenEpisode:
    """An episode that has begun and awaits its reward."""

    key: EpisodeKey
    id: str
    group: OpenGroup
    recorder: RequestRecorder
    active_at: float  # when its client was last heard from or answered, by the clock of `Patience`
    longest_pause: float = 0.0
    in_flight: int = 0  # its requests that are waiting for the server

    def mark_active(self, now: float) -> None:
        """Note that a request has come. The time since the last was a pause, unless the client waited."""
        if not self.in_flight:
            self.longest_pause = max(self.longest_pause, now - self.active_at)
        self.active_at = now

    def is_idle_for(self, seconds: float) -> bool:
        return not self.in_flight and self.recorder.idle_since < time.monotonic() - seconds

    def to_episode(self, outcome: Score | Failure) -> Episode:
        """The record of its turns so far, with that outcome."""
        trace = self.recorder.trace
        if not trace.turns and isinstance(outcome, Score):
            outcome = Failure("harness", "none of its requests was answered")
        failure = outcome if isinstance(outcome, Failure) else None
        return Episode(
            id=self.id,
            group_id=self.group.id,
            task=Task(self.key.task, {"episode": self.key.episode}),
            seed=trace.seed,
            turns=tuple(trace.turns),
            ending="failure" if failure else self.recorder.ending,
            score=outcome if isinstance(outcome, Score) else None,
            failure=failure,
        )


def untrained(episode: Episode) -> Episode:
    """The episode with its reward and its text, but with no token to learn from or to grow stale."""
    turns = (replace(turn, sampler_logprobs=(None,) * len(turn.reply_ids)) for turn in episode.turns)
    return replace(episode, turns=tuple(turns))
