"""Kuhn poker: three cards, one bet, and an equilibrium that is known exactly."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from sapwood.core.task import Split, Task
from sapwood.envs.teams import Ask, Script
from sapwood.tasks.games import SEATS, Game

CARDS = ("Jack", "Queen", "King")
History = tuple[str, ...]  # the moves so far
# Wherever a player has a choice: what it is told, and its passive and its bold move.
CHOICES: Mapping[History, tuple[str, tuple[str, str]]] = {
    (): ("You move first.", ("check", "bet")),
    ("check",): ("Your opponent checks.", ("check", "bet")),
    ("bet",): ("Your opponent bets.", ("fold", "call")),
    ("check", "bet"): ("Your opponent bets.", ("fold", "call")),
}
Strategy = Callable[[str, History], float]  # by its card: how often a player makes the bold move

# How often each of the `CARDS` makes the bold move.
_EQUILIBRIUM: Mapping[History, tuple[float, float, float]] = {
    (): (0, 0, 0),
    ("check",): (1 / 3, 0, 1),
    ("bet",): (0, 1 / 3, 1),
    ("check", "bet"): (0, 1 / 3, 1),
}
OPPONENTS: Mapping[str, Strategy] = {
    "random": lambda card, history: 0.5,
    "bold": lambda card, history: 1.0,
    "equilibrium": lambda card, history: _EQUILIBRIUM[history][CARDS.index(card)],
}
_HELD_OUT: tuple[Split, ...] = ("dev", "validation", "test")


class Kuhn(Game):
    """One hand of Kuhn poker. `opponent` is the fixed strategy that held-out tasks are played against."""

    instructions = "You play poker with one card each. King beats Queen, and Queen beats Jack."
    stake = 2.0

    def __init__(self, opponent: Literal["random", "bold", "equilibrium"] = "random") -> None:
        self.opponent = OPPONENTS[opponent]

    def tasks(self) -> Iterator[Task]:
        for cards in itertools.permutations(CARDS, 2):
            yield Task("-".join(cards), {"cards": cards})
            for seat, split in itertools.product(SEATS, _HELD_OUT):
                # There are only six deals. The splits differ in their random draws.
                data = {"cards": cards, "seat": seat, "luck": split}
                yield Task("-".join([split, *cards, seat]), data, split)

    def play(self, task: Task, seed: int) -> Script:
        cards = task.data["cards"]
        rng = random.Random(seed)
        history: History = ()
        while history in CHOICES:
            self.to_move = len(history) % 2
            card = cards[self.to_move]
            _, (passive, bold) = CHOICES[history]
            if self.is_opponents_move(task):
                move = bold if rng.random() < self.opponent(card, history) else passive
            else:
                reply = yield Ask(SEATS[self.to_move], question(card, history), options=(passive, bold))
                move = reply.text
            history += (move,)
        self.payoff = payoff(cards, history)


def question(card: str, history: History) -> str:
    situation, moves = CHOICES[history]
    return f"{situation} You may {' or '.join(moves)}. Your card: {card}"


def payoff(cards: tuple[str, ...], history: History) -> int:
    """Return the first player's payoff at the end of a hand."""
    if history[-1] == "fold":
        return 1 if len(history) == 2 else -1
    stake = 2 if history[-1] == "call" else 1
    return stake if CARDS.index(cards[0]) > CARDS.index(cards[1]) else -stake
