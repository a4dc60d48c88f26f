"""A game of two players from the package TextArena."""

import contextlib
import random
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Literal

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
_GLOBAL_RANDOM_LOCK = threading.Lock()


class TextArena(Game):
    """A TextArena game. The fixed opponent draws from the listed moves, or is the frozen role `opponent`."""

    def __init__(
        self,
        id: str = "TicTacToe-v0",
        opponent: Literal["random", "model"] = "random",
        games: PositiveInt = 600,
    ) -> None:
        package = optional("textarena", "textarena")
        known = package.envs.registration.ENV_REGISTRY
        if f"{id}-raw" not in known:
            names = [name.removesuffix("-raw") for name in known if name.endswith("-raw")]
            raise InputError(f"env.id: TextArena has no game {id}. {suggest(id, names)[:300]}", "state")
        self.id = id
        self.games = games
        self._random_state = random.Random(0).getstate()
        with self._own_random_state():
            self.game = package.make(f"{id}-raw")
        if opponent == "model":
            self.roles = {**self.roles, OPPONENT: Role(frozen=True)}

    def tasks(self) -> Iterator[Task]:
        try:
            self._reset_game(0)
        except (AssertionError, ValueError) as error:
            raise InputError(
                f"env.id: {self.id} is no game for two ({error}). Name another.", "state"
            ) from None
        if not _moves_in(self._observe()) and OPPONENT not in self.roles:
            raise InputError(f"{self.id} lists no moves to draw from. Set env.opponent=model.", "state")
        for number in range(self.games):
            # Games go to the splits in pairs, so that a held-out split has both seats equally often.
            pair, seat = divmod(number, len(SEATS))
            split = _SPLITS[pair % len(_SPLITS)]
            data: dict[str, object] = {"seed": number}
            if split != "train":
                data["seat"] = SEATS[seat]
            yield Task(str(number), data, split)

    def play(self, task: Task, seed: int) -> Script:
        self._reset_game(task.data["seed"])
        rng = random.Random(seed)
        done = False
        while not done:
            text = self._observe()
            moves = _moves_in(text)
            if not self.is_opponents_move(task):
                reply = yield Ask(SEATS[self.to_move], text, options=moves)
                move = reply.text
            elif OPPONENT in self.roles:
                reply = yield Ask(OPPONENT, text, options=moves)
                move = reply.text
            else:
                move = rng.choice(moves)
            with self._own_random_state():
                done, _ = self.game.step(move)
        rewards, _ = self.game.close()
        self.payoff = max(-1.0, min(1.0, (rewards[0] - rewards[1]) / 2))

    def _reset_game(self, seed: int) -> None:
        with self._own_random_state():
            self.game.reset(num_players=2, seed=seed)

    def _observe(self) -> str:
        """Return what is new to the player who is to move, without its own words or outdated boards."""
        self.to_move, entries = self.game.get_observation()
        boards = [index for index, (_, _, kind) in enumerate(entries) if kind.name == "GAME_BOARD"]
        outdated_boards = boards[:-1]
        return "\n".join(
            _line(sender, message)
            for index, (sender, message, _) in enumerate(entries)
            if sender != self.to_move and index not in outdated_boards
        )

    @contextlib.contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """Swap in this episode's state of the module `random`, which the package uses and all share."""
        with _GLOBAL_RANDOM_LOCK:
            shared_state = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(shared_state)


def _line(sender: int, message: str) -> str:
    is_from_game = sender < 0
    return message if is_from_game else f"Player {sender}: {message}"


def _moves_in(text: str) -> Sequence[str]:
    """Return the moves of the last list of them in the text."""
    lists = _LISTED.findall(text)
    return _MOVE.findall(lists[-1]) if lists else []
