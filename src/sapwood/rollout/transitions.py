"""What followed an action, as something to predict. RWML rewards such predictions, and TAPO imitates them."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from sapwood.core.episode import Episode
from sapwood.core.message import Message


@dataclass(frozen=True)
class Exercise:
    """A question that follows an episode's reply at `turn`, and its answer."""

    episode: Episode
    turn: int
    question: str
    answer: str

    @property
    def messages(self) -> tuple[Message, ...]:
        turns = [turn for turn in self.episode.turns[: self.turn + 1] if turn.purpose == "action"]
        history = (m for turn in turns for m in (*turn.observation, Message.of("assistant", turn.reply)))
        return (*history, Message.of("user", self.question))


def transitions(
    episodes: Sequence[Episode], *, prediction_prompt: str, shuffle_labels: bool, rng: random.Random
) -> list[Exercise]:
    exercises = list(exercises_in(episodes, prediction_prompt))
    answers = [exercise.answer for exercise in exercises]
    if shuffle_labels:
        rng.shuffle(answers)
    return [replace(exercise, answer=answer) for exercise, answer in zip(exercises, answers, strict=True)]


def exercises_in(episodes: Iterable[Episode], question: str) -> Iterator[Exercise]:
    """Each different transition once. The episodes of a group repeat each other's."""
    known = set()
    for episode in episodes:
        for at, result in enumerate(episode.results):
            exercise = Exercise(episode, at, question, result)
            if result.strip() and (key := (exercise.messages, result)) not in known:
                known.add(key)
                yield exercise


AUXILIARIES = {"transitions": transitions}
