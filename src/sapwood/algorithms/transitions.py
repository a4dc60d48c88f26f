"""What followed an action, as something for the model to predict."""

from collections.abc import Iterable, Iterator

from sapwood.algorithms.auxiliary import Exercise
from sapwood.core.episode import Episode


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
