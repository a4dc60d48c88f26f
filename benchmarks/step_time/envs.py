"""Environments of a fixed shape, whatever the model replies, so that both trainers do the same work."""

import itertools
import json
import random
from collections.abc import Iterator

from sapwood import Action, Env, Step, Task
from sapwood.tasks.directory import CITIES, NAMES


class Quiz(Env):
    """A question each turn. Only the first is the task's: after it, every episode gets its own."""

    instructions = "Read each record and reply with the city alone."
    accepts_cut_replies = True

    def __init__(self, questions: int = 16) -> None:
        self.questions = questions
        self.marks: list[bool] = []

    def tasks(self) -> Iterator[Task]:
        return (Task(str(index), {"first": index, "questions": self.questions}) for index in range(100))

    def examples(self) -> list[Task]:
        return [Task("example", {"first": -1, "questions": 3})]

    def reset(self, task: Task, seed: int) -> str:
        self.records = _records(task, seed)
        return self.records[0][0]

    def step(self, action: Action) -> Step:
        self.marks.append(action.text.strip(" .") == self.records[len(self.marks)][1])
        done = len(self.marks) == len(self.records)
        return Step("" if done else self.records[len(self.marks)][0], done)

    def verify(self, task: Task) -> float:
        return sum(self.marks) / len(self.records)

    def reference(self, task: Task) -> list[str]:
        return [city for _, city in _records(task, 0)]


def _records(task: Task, seed: int) -> list[tuple[str, str]]:
    records = []
    for index in range(task.data["questions"]):
        rng = random.Random(f"{seed} {index}" if index else task.data["first"])
        (name, other) = rng.sample(NAMES, 2)
        (old, new) = rng.sample(CITIES, 2)
        records.append((f"{name} left {old} to join {other} in {new}. Where is {name} now?", new))
    return records


class Audit(Env):
    """An agent's episode: a prompt that lists tools, and then the result of a tool at every turn.

    A tool takes about 55 of SmolLM2's tokens, and a row of a result about 27.
    """

    accepts_cut_replies = True

    def __init__(self, tools: int, turns: int, rows: int) -> None:
        self.turns_left = turns
        self.rows = rows
        schemas = map(_tool_schema, itertools.islice(itertools.cycle(CITIES), tools))
        self.instructions = "\n".join(
            ["You audit a register of residents. Think, and then call a tool.", *schemas]
        )

    def tasks(self) -> Iterator[Task]:
        return (Task(name, {"name": name}) for name in NAMES)

    def reset(self, task: Task, seed: int) -> str:
        self.rng = random.Random(seed)
        return f"Find every move of {task.data['name']}."

    def step(self, action: Action) -> Step:
        self.turns_left -= 1
        return Step(json.dumps([_move(self.rng) for _ in range(self.rows)]), done=not self.turns_left)

    def verify(self, task: Task) -> float:
        return self.rng.random()  # it differs within every group, so no episode is skipped


def _tool_schema(city: str) -> str:
    schema = {
        "name": f"list_{city.lower()}",
        "description": f"List who lives in {city}, and where each of them lived before.",
        "parameters": {"page": {"type": "integer", "description": "The page, counted from 1."}},
    }
    return json.dumps(schema)


def _move(rng: random.Random) -> dict[str, object]:
    return {"name": rng.choice(NAMES), "from": rng.choice(CITIES), "year": rng.randint(1990, 2025)}


def sample_texts() -> list[str]:
    """Return texts like those of `Audit`, to fit a tokenizer to."""
    rng = random.Random(0)
    return [*map(_tool_schema, CITIES), *(json.dumps(_move(rng)) for _ in range(1000))]


class Essay(Env):
    """One long reply to a short prompt. The reward differs within every group, so no episode is skipped."""

    accepts_cut_replies = True

    def tasks(self) -> Iterator[Task]:
        return (Task(city, {"city": city}) for city in CITIES)

    def reset(self, task: Task, seed: int) -> str:
        self.words: list[str] = []
        return f"Write a long essay on the history of {task.data['city']}."

    def step(self, action: Action) -> Step:
        self.words = action.text.split()
        return Step(done=True)

    def verify(self, task: Task) -> float:
        return len(set(self.words)) / max(1, len(self.words))
