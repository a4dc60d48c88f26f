"""A long diary, and then a question about something in it. It is for `harness.memory`."""

import random
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from sapwood.core.env import Action, Env, Step
from sapwood.core.task import Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.tasks.directory import CITIES, NAMES

FILLERS = ("likes tea", "bought a hat", "sleeps late", "lost a key", "has a cat", "plays chess")
TASKS = 2000


class Recall(Env):
    """A diary of `lines`, of which `facts` say where one of `people` lives. The latest fact counts."""

    instructions = "Answer the question with the name of a city."

    def __init__(
        self,
        lines: Annotated[int, Field(ge=1, le=100_000)] = 64,
        facts: Annotated[int, Field(ge=1)] = 6,
        people: Annotated[int, Field(ge=1, le=len(NAMES))] = 4,
    ) -> None:
        if facts > lines:
            raise ValueError("env.facts are among env.lines, so they cannot be more")
        self.shape = {"lines": lines, "facts": facts, "people": people}
        self.answer = ""

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30), **self.shape}, TASKS)

    def examples(self) -> list[Task]:
        return [Task("example", {"seed": 1, "lines": 2, "facts": 2, "people": 2})]

    def reset(self, task: Task, seed: int) -> str:
        diary, name, _ = _story(task)
        return "\n".join([*diary, f"Where does {name} live?"])

    def step(self, action: Action) -> Step:
        self.answer = action.text.strip(" .\n")
        return Step(done=True)

    def verify(self, task: Task) -> float:
        return float(self.answer == self.expected(task))

    def allowed_actions(self) -> list[str]:
        return list(CITIES)

    def snapshot(self) -> object:
        return self.answer

    def restore(self, snapshot: Any) -> None:
        self.answer = snapshot

    def expected(self, task: Task) -> str:
        _, _, city = _story(task)
        return city

    def reference(self, task: Task) -> list[str]:
        return [self.expected(task)]


def _story(task: Task) -> tuple[list[str], str, str]:
    """Return the diary, the person whom the question is about, and where they live at its end."""
    rng = random.Random(task.data["seed"])
    length = task.data["lines"]
    people = rng.sample(NAMES, task.data["people"])
    fact_lines = set(rng.sample(range(length), task.data["facts"]))
    diary = []
    homes: dict[str, str] = {}
    for line in range(length):
        name = rng.choice(people)
        if line in fact_lines:
            homes[name] = rng.choice(CITIES)
            diary.append(f"{name} lives in {homes[name]}.")
        else:
            diary.append(f"{name} {rng.choice(FILLERS)}.")
    name, city = rng.choice(list(homes.items()))
    return diary, name, city
