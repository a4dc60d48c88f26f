"""What an auxiliary objective gives the learner."""

from dataclasses import dataclass

from sapwood.core.episode import Episode
from sapwood.core.message import Message


@dataclass(frozen=True)
class Exercise:
    """A supervised example: a question that follows an episode's reply at `turn`, and its answer."""

    episode: Episode
    turn: int
    question: str
    answer: str

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation up to that reply, and then the question."""
        history: list[Message] = []
        for turn in self.episode.turns[: self.turn + 1]:
            if turn.purpose == "action":
                history += [*turn.observation, Message.of("assistant", turn.reply)]
        return (*history, Message.of("user", self.question))
