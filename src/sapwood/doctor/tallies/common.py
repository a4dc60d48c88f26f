from collections import defaultdict, deque

from sapwood.core.finding import Example
from sapwood.core.text import shorten
from sapwood.logs.records import Move, Rollout
from sapwood.stats.trends import Curve

EXAMPLES = 3
EXCERPT = 160
MAX_KEYS = 100_000  # tasks or replies that are told apart


class Series:
    """Means by step. A log without steps has the one step 0."""

    def __init__(self) -> None:
        self._sums: dict[int, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add(self, step: int | None, total: float, count: float = 1) -> None:
        if (sums := self._sums.get(step or 0)) is None:
            self._sums[step or 0] = [total, count]
        else:
            sums[0] += total
            sums[1] += count

    def curve(self) -> Curve:
        steps = sorted(self._sums)
        sums = [self._sums[step] for step in steps]
        return Curve(steps, [total / count for total, count in sums], [count for _, count in sums])


class Latest:
    """The last few episodes that show each topic, of different tasks, and the move to look at."""

    def __init__(self) -> None:
        self._kept: dict[str, deque[tuple[Rollout, Move | None]]] = defaultdict(
            lambda: deque(maxlen=EXAMPLES)
        )

    def add(self, topic: str, rollout: Rollout, move: Move | None = None) -> None:
        if not (kept := self._kept[topic]) or kept[-1][0].task != rollout.task:
            kept.append((rollout, move))

    def rollouts(self) -> list[Rollout]:
        return [rollout for kept in self._kept.values() for rollout, _ in kept]

    def of(self, topic: str) -> tuple[Example, ...]:
        return tuple(example(*kept) for kept in self._kept.get(topic, ()))


def example(rollout: Rollout, move: Move | None = None) -> Example:
    """By default it quotes how the episode ended."""
    expected = f" (expected {ending_of(rollout.answer)})" if rollout.answer and not move else ""
    move = move or (rollout.moves[-1] if rollout.moves else Move(""))
    outcome = rollout.failure.summary if rollout.failure else move.result
    excerpt = " -> ".join(filter(None, [ending_of(move.text), opening_of(outcome)]))
    return Example(rollout.place, rollout.step, rollout.task, rollout.reward, excerpt + expected)


def opening_of(text: str) -> str:
    return shorten(text, EXCERPT, one_line=True)


def ending_of(text: str) -> str:
    return shorten(text, EXCERPT, keep="end", one_line=True)
