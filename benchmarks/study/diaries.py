"""What `tiny` imitates before the study `memory`: to keep a word or a line, but not which one."""

import random
from collections.abc import Iterator

from sapwood import Action, Env, Step, Task
from sapwood.envs.datasets.splits import generate_tasks
from sapwood.tasks.recall import Recall

KEEP = "Keep a word."
OPERATIONS = ("add", "noop") * 3 + ("update 1", "update 2", "delete 1", "delete 2")
MOST_LINES = 3
REQUESTS = 20_000  # too many to learn by heart


class Copying(Env):
    """A request for a memory. The old one will do, or any line's last word, and the reference draws one."""

    instructions, kept = KEEP, ""

    def tasks(self) -> Iterator[Task]:
        return generate_tasks(lambda rng: {"seed": rng.randrange(1 << 30)}, REQUESTS)

    def reset(self, task: Task, seed: int) -> str:
        question, (earlier, *chunk) = _request(task)
        return "\n".join([f"Question: {question}", f"Memory: {_last_word(earlier)}", "Text:", *chunk])

    def step(self, action: Action) -> Step:
        self.kept = action.text
        return Step(done=True)

    def verify(self, task: Task) -> float:
        return float(self.kept in map(_last_word, _request(task)[1]))

    def reference(self, task: Task) -> list[str]:
        return [_last_word(random.Random(task.id).choice(_request(task)[1]))]


class Filing(Copying):
    """A request for an operation on the bank. Any will do, and the reference draws one."""

    def reset(self, task: Task, seed: int) -> str:
        *shown, new = _request(task)[1][:MOST_LINES]
        shown = shown[task.data["seed"] % 2 :]
        return "\n".join([*(f"{number}: {line}" for number, line in enumerate(shown, 1)), f"New: {new}"])

    def verify(self, task: Task) -> float:
        return float(self.kept in OPERATIONS)

    def reference(self, task: Task) -> list[str]:
        return [random.Random(task.id).choice(OPERATIONS)]


class Reminded(Recall):
    """The question, after a memory that is its answer."""

    def reset(self, task: Task, seed: int) -> str:
        return f"{self.expected(task)}\n{super().reset(task, seed).splitlines()[-1]}"


def _request(task: Task) -> tuple[str, list[str]]:
    rng = random.Random(task.data["seed"])
    shape = {"lines": rng.randint(2, 1 + MOST_LINES), "facts": rng.randint(1, 2), "people": 4}
    *lines, question = Recall().reset(Task(task.id, task.data | shape), 0).splitlines()
    return question, lines


def _last_word(line: str) -> str:
    return line.split()[-1].rstrip(".")
