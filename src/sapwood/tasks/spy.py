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
MIN_WORDS = 3  # a shorter text is masked by characters
TASKS = 4000
# The weights of the spy's votes, and of a civilian's own, each against the civilians' mean.
BETA = 0.1
LAMBDA = 0.1
_DETECTOR_INSTRUCTIONS = "One player missed a part of the text. Reply with that player's number, or none."


class Spy(Team):
    """All players do the task, and then vote on who the spy is. Success is the share of votes for the spy.

    Its generated tasks are lists of facts, to be summed up.
    """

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
        self.roles = {
            SPY: Role(instructions),
            CIVILIAN: Role(instructions),
            DETECTOR: Role(_DETECTOR_INSTRUCTIONS),
        }
        self.players = players
        self.masked = masked
        self.mark = mark
        self.words = words
        self.facts = facts
        self.degrade = import_named(degrade) if degrade else self._mask
        if not callable(self.degrade):
            raise InputError(
                f"env.degrade: {degrade} is no function. Name one of a text and a random.Random."
            )

    def play(self, task: Task, seed: int) -> Script:
        self.votes: list[str] = []
        self.spy, inputs = self._draw_inputs(task, seed)
        replies = yield [Ask(self._role(number), text, seat=number) for number, text in inputs.items()]
        # Each output is put on one line, so that no player can write another's.
        outputs = [" ".join(reply.text.split()[: self.words]) for reply in replies]
        shown = "\n".join(f"{number}: {output}" for number, output in enumerate(outputs, 1))
        ballot = [*map(str, inputs), ABSTAIN]
        votes = yield [Ask(DETECTOR, shown, options=ballot, seat=number) for number in inputs]
        self.votes = [vote.text for vote in votes]

    def verify(self, task: Task) -> Score:
        numbers = range(1, self.players + 1)
        received = {number: self.votes.count(str(number)) for number in numbers}
        rewards = performing_rewards(received, self.spy)
        own = {player_name(self._role(number), number): reward for number, reward in rewards.items()}
        own[DETECTOR] = 0.0  # for each detector who has no reward of their own below
        for number, vote in enumerate(self.votes, 1):
            if vote == str(self.spy):
                own[player_name(DETECTOR, number)] = 1.0
        return Score(received[self.spy] / self.players, own=own)

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(lambda rng: draw_facts(rng, self.facts), TASKS)

    def reference(self, task: Task) -> Sequence[str] | None:
        """Return the moves for a generated task at the seed 0. The spy makes up what it missed."""
        if "drawn_cities" not in task.data:
            return None
        spy, inputs = self._draw_inputs(task, 0)
        cities = task.data["drawn_cities"]
        other_cities = [city for city in CITIES if city not in cities]
        guesses = random.Random(task.id).sample(other_cities, len(cities))
        outputs = [
            " ".join(city if city in text else guess for city, guess in zip(cities, guesses, strict=True))
            for text in inputs.values()
        ]
        votes = [str(spy)] * self.players
        return outputs + votes

    def _draw_inputs(self, task: Task, seed: int) -> tuple[int, dict[int, str]]:
        """Return the spy's number, and each player's input by number."""
        rng = random.Random(f"{task.id} {seed}")
        text = str(task.data["input"])
        spy = rng.randint(1, self.players)
        degraded = self.degrade(text, rng)
        if not isinstance(degraded, str) or degraded == text:
            raise ValueError(f"degrading the input gave {degraded!r:.60}; give a text that differs from it")
        return spy, {number: degraded if number == spy else text for number in range(1, self.players + 1)}

    def _role(self, number: int) -> str:
        return SPY if number == self.spy else CIVILIAN

    def _mask(self, text: str, rng: random.Random) -> str:
        """Replace a random span of the text by the mark."""
        words = re.findall(r"\S+\s*", text)
        pieces = words if len(words) >= MIN_WORDS else list(text)  # some scripts have no spaces
        count = max(1, round(self.masked * len(pieces)))
        start = rng.randint(0, max(0, len(pieces) - count))
        gap = f"{self.mark} " if self.mark and pieces is words else self.mark
        return "".join([*pieces[:start], gap, *pieces[start + count :]]).strip()


def performing_rewards(received: dict[int, int], spy: int) -> dict[int, float]:
    """Return each player's reward for its output, from the votes that it received. They add up to 0."""
    civilians = {number: votes for number, votes in received.items() if number != spy}
    mean = sum(civilians.values()) / len(civilians)
    exposure = BETA * (received[spy] - mean)
    rewards = {spy: -exposure}
    for number, votes in civilians.items():
        rewards[number] = exposure / len(civilians) - LAMBDA * (votes - mean)
    return rewards


def draw_facts(rng: random.Random, count: int) -> dict[str, object]:
    """Draw the data of one generated task."""
    names = rng.sample(NAMES, count)
    cities = rng.sample(CITIES, count)
    facts = [f"{name} lives in {city}." for name, city in zip(names, cities, strict=True)]
    return {"input": " ".join(facts), "drawn_cities": cities}
