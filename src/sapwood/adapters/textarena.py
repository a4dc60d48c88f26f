"""A game of two players from the package TextArena."""

import contextlib
import random
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from sapwood.core.errors import InputError, suggest
from sapwood.core.extras import optional
from sapwood.core.task import Split, Task
from sapwood.envs.teams import Ask, Role, Script
from sapwood.tasks.games import SEATS, Game

OPPONENT = "opponent"
_SPLITS: Sequence[Split] = ("train", "test", "train", "dev", "train", "validation")
_LISTED = re.compile(r"available (?:moves|actions)\b.*", re.I)
_MOVE = re.compile(r"\[[^\[\]]+\]")
_GLOBAL_RANDOM = threading.Lock()


class TextArena(Game):
    """The fixed opponent draws from the moves that the game lists, or is the frozen role `opponent`."""

    def __init__(
        self,
        id: str = "TicTacToe-v0",
        opponent: Literal["random", "model"] = "random",
        games: PositiveInt = 600,
    ) -> None:
        package = optional("textarena", "textarena")
        known = package.envs.registration.ENV_REGISTRY
        if f"{id}-raw" not in known:
            plain = [name.removesuffix("-raw") for name in known if name.endswith("-raw")]
            raise InputError(f"env.id: TextArena has no game {id}. {suggest(id, plain)[:300]}", "state")
        self.id, self.games, self._state = id, games, random.Random(0).getstate()
        with self._own_luck():
            self.game = package.make(f"{id}-raw")
        if opponent == "model":
            self.roles = {**self.roles, OPPONENT: Role(frozen=True)}

    def tasks(self) -> Iterator[Task]:
        try:
            self._begin(0)
        except (AssertionError, ValueError) as error:
            raise InputError(
                f"env.id: {self.id} is no game for two ({error}). Name another.", "state"
            ) from None
        if not _moves_in(self._observe()) and OPPONENT not in self.roles:
            raise InputError(f"{self.id} lists no moves to draw from. Set env.opponent=model.", "state")
        for number in range(self.games):
            seat = (
                {"seat": SEATS[number % 2]}
                if (split := _SPLITS[number // 2 % len(_SPLITS)]) != "train"
                else {}
            )
            yield Task(str(number), {"seed": number, **seat}, split)

    def play(self, task: Task, seed: int) -> Script:
        self._begin(task.data["seed"])
        rng, done = random.Random(seed), False
        while not done:
            moves = _moves_in(text := self._observe())
            if not self.is_opponents_move(task):
                move = (yield Ask(SEATS[self.to_move], text, options=moves)).text
            elif OPPONENT in self.roles:
                move = (yield Ask(OPPONENT, text, options=moves)).text
            else:
                move = rng.choice(moves)
            with self._own_luck():
                done, _ = self.game.step(move)
        rewards, _ = self.game.close()
        self.payoff = max(-1.0, min(1.0, (rewards[0] - rewards[1]) / 2))

    def _begin(self, seed: int) -> None:
        with self._own_luck():
            self.game.reset(num_players=2, seed=seed)

    def _observe(self) -> str:
        """What is new to the player who is to move, without its own words or outdated boards."""
        self.to_move, news = self.game.get_observation()
        boards = [entry for entry in news if entry[2].name == "GAME_BOARD"]
        kept = [e for e in news if e[0] != self.to_move and not any(e is old for old in boards[:-1])]
        return "\n".join(_line(*entry) for entry in kept)

    @contextlib.contextmanager
    def _own_luck(self) -> Iterator[None]:
        """The package draws from the module `random`, which all episodes share."""
        with _GLOBAL_RANDOM:
            others = random.getstate()
            random.setstate(self._state)
            try:
                yield
            finally:
                self._state = random.getstate()
                random.setstate(others)


def _line(sender: int, message: str, _: Any) -> str:
    return message if sender < 0 else f"Player {sender}: {message}"


def _moves_in(text: str) -> Sequence[str]:
    return [move for line in _LISTED.findall(text)[-1:] for move in _MOVE.findall(line)]
