"""The episodes that findings quote."""

from collections import defaultdict, deque

from sapwood.core.finding import Example
from sapwood.core.text import shorten
from sapwood.logs.records import Move, Rollout

EXAMPLES = 3  # for each finding
EXCERPT = 160  # characters


class RecentExamples:
    """The last few episodes that show each topic, such as "failed", each with the move to look at."""

    def __init__(self) -> None:
        self._kept: dict[str, deque[tuple[Rollout, Move | None]]] = defaultdict(
            lambda: deque(maxlen=EXAMPLES)
        )

    def add(self, topic: str, rollout: Rollout, move: Move | None = None) -> None:
        kept = self._kept[topic]
        # A group's episodes come in a row, and would fill all the places with one task.
        if not kept or kept[-1][0].task != rollout.task:
            kept.append((rollout, move))

    def rollouts(self) -> list[Rollout]:
        return [rollout for kept in self._kept.values() for rollout, _ in kept]

    def of(self, topic: str) -> tuple[Example, ...]:
        return tuple(example(rollout, move) for rollout, move in self._kept.get(topic, ()))


def example(rollout: Rollout, move: Move | None = None) -> Example:
    """Quote a move and its result. By default that is the last one, with the expected answer."""
    expected = ""
    if move is None:
        move = rollout.moves[-1] if rollout.moves else Move("")
        if rollout.answer:
            expected = f" (expected {_end_of(rollout.answer)})"
    result = rollout.failure.summary if rollout.failure else move.result
    excerpt = " -> ".join(filter(None, [_end_of(move.text), start_of(result)]))
    return Example(rollout.place, rollout.step, rollout.task, rollout.reward, excerpt + expected)


def start_of(text: str) -> str:
    """Return an excerpt of an error or a result, which says at its start what happened."""
    return shorten(text, EXCERPT, one_line=True)


def _end_of(text: str) -> str:
    """Return an excerpt of a reply, which has its answer at the end."""
    return shorten(text, EXCERPT, keep="end", one_line=True)
