"""The record of an episode while it is played, and the points at which it can be forked."""

from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.core.episode import Branch, Score, Turn
from sapwood.core.message import Message
from sapwood.harness.conversation import SamplingContext
from sapwood.harness.history import ForkPoint, ForkPoints, TeamForkPoint


@dataclass(frozen=True)
class Fork:
    """The point of an earlier episode from which a new one goes on."""

    branch: Branch
    turns: Sequence[Turn]  # all the turns of the earlier episode
    point: ForkPoint | TeamForkPoint

    @property
    def kept_turns(self) -> Sequence[Turn]:
        """The turns that the two episodes share."""
        return self.turns[: self.branch.turn]


@dataclass
class Trace(SamplingContext):
    """An episode in progress. The caller makes it and the harness fills it in, so it survives a failure."""

    last_observation: tuple[Message, ...] = ()  # what no turn has answered yet
    fork: Fork | None = None
    fork_points: ForkPoints | None = None  # if given, it receives the fork point before each action
    score: Score | None = None  # set by a user's function that scores itself
