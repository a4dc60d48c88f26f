"""The quickstart task: follow a chain of bosses through a staff directory."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from sapwood.core.env import ToolCall
from sapwood.core.task import Split, Task
from sapwood.envs.tools import ToolEnv, tool

NAMES = (
    "Alice Ben Clara David Emma Frank Grace Henry Julia Kevin "
    "Laura Mark Nina Oscar Paul Rose Sam Tom Victor Wendy"
).split()
CITIES = (
    "Paris London Rome Berlin Madrid Vienna Dublin Athens Tokyo Cairo Sydney Boston "
    "Chicago Moscow Delhi Toronto"
).split()
SPLIT_SIZES: dict[Split, int] = {"test": 500, "validation": 200, "dev": 200, "train": 4000}
MAX_HOPS = 8


class Directory(ToolEnv):
    """Questions about a directory. Each task has its own people, so an answer can only be looked up.

    One hop asks where a person lives, two where their boss lives, and so on. It takes `hops + 1` turns.
    """

    instructions = (
        "Answer the question. Reply with one line: search NAME to look a person up, or answer CITY."
    )

    def __init__(self, hops: int = 2) -> None:
        if not 1 <= hops <= MAX_HOPS:
            raise ValueError(f"env.hops must be from 1 to {MAX_HOPS}")
        self.hops = hops
        self.answered: str | None = None

    def tasks(self) -> Iterator[Task]:
        rng = random.Random(self.hops)
        seen = {_puzzle(task) for task in self.examples()}
        for split, size in SPLIT_SIZES.items():
            for index in range(size):
                # Tasks with the same chain and answer are the same puzzle; none may be in two splits.
                task = _draw(f"{split}-{index}", split, self.hops, rng)
                while _puzzle(task) in seen:
                    task = _draw(task.id, split, self.hops, rng)
                seen.add(_puzzle(task))
                yield task

    def examples(self) -> Sequence[Task]:
        rng = random.Random("examples")
        return [_draw(f"example-{hops}", "train", hops, rng) for hops in (1, max(2, self.hops))]

    def reset(self, task: Task, seed: int) -> str:
        self.people = {person["name"]: person for person in task.data["people"]}
        bosses = "the boss of " * (task.data["hops"] - 1)
        return f"Where does {bosses}{task.data['people'][0]['name']} live?"

    @tool
    def search(self, name: str) -> str:
        """Look up a person's city and boss."""
        person = self.people.get(name.rstrip("."))
        if person is None:
            raise ValueError("Nobody has that name.")
        return "{name} lives in {city}. The boss of {name} is {boss}.".format_map(person)

    @tool(ends=True)
    def answer(self, city: str) -> None:
        """Give the final answer."""
        self.answered = city.rstrip(".")

    def allowed_actions(self) -> list[ToolCall]:
        searches = [ToolCall("search", {"name": name}) for name in NAMES]
        return searches + [ToolCall("answer", {"city": city}) for city in CITIES]

    def snapshot(self) -> object:
        return self.people, self.answered

    def restore(self, snapshot: Any) -> None:
        self.people, self.answered = snapshot

    def verify(self, task: Task) -> float:
        return float(self.answered == self.expected(task))

    def expected(self, task: Task) -> str:
        return _chain(task)[-1]["city"]

    def reference(self, task: Task) -> list[ToolCall]:
        chain = _chain(task)
        searches = [ToolCall("search", {"name": person["name"]}) for person in chain]
        return [*searches, ToolCall("answer", {"city": chain[-1]["city"]})]


def _draw(task_id: str, split: Split, hops: int, rng: random.Random) -> Task:
    """Draw people in a ring, each the boss of the one before. The question is about the first."""
    count = max(4, hops + 2)
    names = rng.sample(NAMES, count)
    cities = rng.sample(CITIES, count)
    people = [{"name": names[i], "city": cities[i], "boss": names[(i + 1) % count]} for i in range(count)]
    return Task(task_id, {"hops": hops, "people": people}, split)


def _chain(task: Task) -> list[dict[str, str]]:
    """Return the people who have to be looked up, in order."""
    return task.data["people"][: task.data["hops"]]


def _puzzle(task: Task) -> str:
    """Return what a solver sees on the way to the answer."""
    return str(_chain(task))
