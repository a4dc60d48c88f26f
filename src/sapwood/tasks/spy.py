"""SpyRL's game, around any task without an answer: one player's input is degraded, and all vote on whose."""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field, PositiveInt

from sapwood.core.episode import Score, player_name
from sapwood.core.errors import InputError
from sapwood.core.task import Column, Task
from sapwood.core.user_code import import_named
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.teams import Ask, Role, Script, Team
from sapwood.tasks.directory import CITIES, NAMES

SPY = "spy"
CIVILIAN = "civilian"
DETECTOR = "detector"
ABSTAIN = "none"
MIN_WORDS = 3
BETA = LAMBDA = 0.1
_DETECTING = "One player missed a part of the text. Reply with that player's number, or none."


class Spy(Team):
    """Success is the share of votes for the spy. Its own tasks are lists of facts, to be summed up."""

    columns = (Column("input", ("prompt", "text", "question", "document"), identifies=True),)

    def __init__(
        self,
        instructions: str = "Sum up the text: name its cities, in order.",
        players: Annotated[int, Field(ge=3, le=9)] = 5,
        masked: Annotated[float, Field(gt=0, lt=1)] = 0.2,
        mark: str = "...",
        degrade: str | None = None,
        words: PositiveInt | None = None,
        facts: Annotated[int, Field(ge=2, le=8)] = 5,
    ) -> None:
        # The spy is not told, or it could learn to hide in other ways than by doing well.
        self.roles = {SPY: Role(instructions), CIVILIAN: Role(instructions), DETECTOR: Role(_DETECTING)}
        self.players, self.masked, self.mark, self.words = players, masked, mark, words
        self.facts = facts
        self.degrade = import_named(degrade) if degrade else self._mask
        if not callable(self.degrade):
            raise InputError(
                f"env.degrade: {degrade} is no function. Name one of a text and a random.Random."
            )

    def play(self, task: Task, seed: int) -> Script:
        self.votes: list[str] = []
        self.spy, inputs = self._deal(task, seed)
        replies = yield [Ask(self._role(number), text, seat=number) for number, text in inputs.items()]
        # On one line each, so that no player can write another's.
        outputs = [" ".join(reply.text.split()[: self.words]) for reply in replies]
        shown = "\n".join(f"{number}: {output}" for number, output in enumerate(outputs, 1))
        ballot = [*map(str, inputs), ABSTAIN]
        votes = yield [Ask(DETECTOR, shown, options=ballot, seat=number) for number in inputs]
        self.votes = [vote.text for vote in votes]

    def verify(self, task: Task) -> Score:
        numbers = range(1, self.players + 1)
        received = {number: self.votes.count(str(number)) for number in numbers}
        own = {player_name(self._role(n), n): r for n, r in performing_rewards(received, self.spy).items()}
        own[DETECTOR] = 0.0
        own |= {
            player_name(DETECTOR, n): 1.0 for n, vote in enumerate(self.votes, 1) if vote == str(self.spy)
        }
        return Score(received[self.spy] / self.players, own=own)

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(lambda rng: draw_facts(rng, self.facts), 4000)

    def reference(self, task: Task) -> Sequence[str] | None:
        """For its own tasks, at the seed 0. The spy makes up what it missed."""
        if "drawn_cities" not in task.data:
            return None
        (spy, inputs), facts = self._deal(task, 0), task.data["drawn_cities"]
        guesses = random.Random(task.id).sample([city for city in CITIES if city not in facts], len(facts))
        outputs = [
            " ".join(city if city in text else guess for city, guess in zip(facts, guesses, strict=True))
            for text in inputs.values()
        ]
        return [*outputs, *[str(spy)] * self.players]

    def _deal(self, task: Task, seed: int) -> tuple[int, dict[int, str]]:
        rng, text = random.Random(f"{task.id} {seed}"), str(task.data["input"])
        spy, degraded = rng.randint(1, self.players), self.degrade(text, rng)
        if not isinstance(degraded, str) or degraded == text:
            raise ValueError(f"degrading the input gave {degraded!r:.60}; give a text that differs from it")
        return spy, {number: degraded if number == spy else text for number in range(1, self.players + 1)}

    def _role(self, number: int) -> str:
        return SPY if number == self.spy else CIVILIAN

    def _mask(self, text: str, rng: random.Random) -> str:
        words = re.findall(r"\S+\s*", text)
        pieces = words if len(words) >= MIN_WORDS else list(text)  # some scripts have no spaces
        count = max(1, round(self.masked * len(pieces)))
        start = rng.randint(0, max(0, len(pieces) - count))
        gap = f"{self.mark} " if self.mark and pieces is words else self.mark
        return "".join([*pieces[:start], gap, *pieces[start + count :]]).strip()


def performing_rewards(received: dict[int, int], spy: int) -> dict[int, float]:
    """From the votes that each player received. They add up to 0."""
    civilians = {number: votes for number, votes in received.items() if number != spy}
    mean = sum(civilians.values()) / len(civilians)
    exposure = BETA * (received[spy] - mean)
    return {spy: -exposure} | {
        number: exposure / len(civilians) - LAMBDA * (votes - mean) for number, votes in civilians.items()
    }


def draw_facts(rng: random.Random, count: int) -> dict[str, object]:
    names, cities = rng.sample(NAMES, count), rng.sample(CITIES, count)
    return {"input": " ".join(map("{} lives in {}.".format, names, cities)), "drawn_cities": cities}
