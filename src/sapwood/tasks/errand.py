"""Two shoppers fetch a list between them. They act at once and cannot talk, so they need a convention."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.envs.teams import Ask, Role, Script, Team

STOCK = "apples bread butter cheese coffee eggs fish honey milk oil rice salt soap sugar tea wine".split()
MAX_TASKS = 1500


class Errand(Team):
    """A cooperative game with just enough rounds. Each pays both shoppers for the share that it fetched."""

    instructions = "You and a partner each fetch one thing from the list. Do not fetch the same. Name yours."
    roles = {"left": Role("You start from the left."), "right": Role("You start from the right.")}

    def __init__(self, rounds: Annotated[int, Field(ge=1, le=6)] = 2) -> None:
        self.rounds = rounds

    def tasks(self) -> Iterator[Task]:
        example = self.examples()[0].data
        possible_lists = math.comb(len(STOCK), 2 * self.rounds)
        tasks = generate_tasks(self._draw, min(MAX_TASKS, possible_lists))
        return (task for task in tasks if task.data != example)

    def examples(self) -> Sequence[Task]:
        return [Task("example", self._draw(random.Random("example")))]

    def play(self, task: Task, seed: int) -> Script:
        self.needed = list(task.data["list"])
        for _ in range(self.rounds):
            text = f"List: {', '.join(self.needed)}."
            replies = yield [Ask(role, text, options=STOCK) for role in self.roles]
            fetched = {reply.text for reply in replies} & set(self.needed)
            self.needed = [item for item in self.needed if item not in fetched]
            self.shape("fetched", len(fetched) / len(task.data["list"]))

    def verify(self, task: Task) -> float:
        return float(not self.needed)

    def reference(self, task: Task) -> list[str]:
        """Have the shoppers work inwards from the two ends of the list."""
        items = task.data["list"]
        return [item for number in range(self.rounds) for item in (items[number], items[-1 - number])]

    def _draw(self, rng: random.Random) -> dict[str, list[str]]:
        return {"list": sorted(rng.sample(STOCK, 2 * self.rounds))}
