"""What followed an action, as something for the model to predict."""

from collections.abc import Iterable, Iterator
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


def transitions_in(episodes: Iterable[Episode], question: str) -> Iterator[Exercise]:
    """Yield each different transition once, since the episodes of a group repeat each other's."""
    seen = set()
    for episode in episodes:
        for turn, result in enumerate(episode.results):
            if not result.strip():
                continue
            exercise = Exercise(episode, turn, question, result)
            key = (exercise.messages, result)
            if key not in seen:
                seen.add(key)
                yield exercise
