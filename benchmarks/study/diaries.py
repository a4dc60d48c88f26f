"""What `tiny` imitates before the study `memory`: to copy a line, but not which one is worth keeping."""

import random
from collections.abc import Iterator

from sapwood import Action, Env, Step, Task
from sapwood.envs.builtin.recall import Recall
from sapwood.envs.splits import generated

KEEP = "Keep a line."
MOST_LINES = 3


class Copying(Env):
    """A request for a memory. Any of its lines will do, and the reference draws one by chance."""

    instructions = KEEP

    def tasks(self) -> Iterator[Task]:
        return generated(lambda rng: {"seed": rng.randrange(1 << 30)}, 2000)

    def reset(self, task: Task, seed: int) -> str:
        question, (memory, *chunk) = _request(task)
        return "\n".join([f"Question: {question}", f"Memory: {memory}", "Text:", *chunk])

    def step(self, action: Action) -> Step:
        self.kept = action.text
        return Step(done=True)

    def verify(self, task: Task) -> float:
        return float(self.kept in _request(task)[1])

    def reference(self, task: Task) -> list[str]:
        return [random.Random(task.id).choice(_request(task)[1])]


def _request(task: Task) -> tuple[str, list[str]]:
    rng = random.Random(task.data["seed"])
    count = rng.randint(2, 1 + MOST_LINES)
    shape = {"lines": count, "facts": rng.randint(1, 2), "people": 4}
    *lines, question = Recall().reset(Task(task.id, task.data | shape), 0).splitlines()
    return question, lines
