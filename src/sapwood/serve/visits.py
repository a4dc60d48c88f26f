"""An outside agent's episode while it is open, and the group that it has a seat in."""

import time
from dataclasses import dataclass, field, replace

from sapwood.core.episode import Episode, Failure, Score
from sapwood.core.task import Task
from sapwood.proxy.recorder import Dialogue

Key = tuple[str, str]  # the agent's names for a task and an episode
Outcome = Score | Failure


@dataclass(eq=False)
class Seating:
    """A group in the making."""

    id: str
    task: str
    size: int
    active_at: float  # by the clock of `Patience`
    seated: int = 0
    playing: list["Visit"] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)  # that have closed
    handed_in: bool = False
    touched: float = field(default_factory=time.monotonic)

    @property
    def vacancies(self) -> int:
        return self.size - len(self.episodes)

    @property
    def is_usable(self) -> bool:
        return sum(episode.score is not None for episode in self.episodes) >= min(2, self.size)


@dataclass(eq=False)
class Visit:
    key: Key
    id: str
    group: Seating
    dialogue: Dialogue
    heard_at: float  # by the clock of `Patience`
    longest_pause: float = 0.0
    being_served: int = 0  # its requests that wait for us

    def hear(self, now: float) -> None:
        if not self.being_served:
            self.longest_pause = max(self.longest_pause, now - self.heard_at)
        self.heard_at = now

    def is_idle_for(self, seconds: float) -> bool:
        return not self.being_served and self.dialogue.idle_since < time.monotonic() - seconds

    def episode(self, outcome: Outcome) -> Episode:
        trace = self.dialogue.trace
        if not trace.turns and isinstance(outcome, Score):
            outcome = Failure("harness", "none of its requests was answered")
        score, failure = (outcome, None) if isinstance(outcome, Score) else (None, outcome)
        task = Task(self.key[0], {"episode": self.key[1]})
        ending = "failure" if failure else self.dialogue.ending
        return Episode(
            self.id, self.group.id, task, trace.seed, tuple(trace.turns), ending, score, failure=failure
        )


def untrained(episode: Episode) -> Episode:
    """With its reward and its text, but no token to learn from or to grow stale."""
    turns = (replace(turn, sampler_logprobs=(None,) * len(turn.reply_ids)) for turn in episode.turns)
    return replace(episode, turns=tuple(turns))
