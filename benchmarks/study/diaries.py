"""What `tiny` imitates before the study `memory`: to keep a word, but not which one is worth keeping."""

import random
from collections.abc import Iterator

from sapwood import Action, Env, Step, Task
from sapwood.envs.builtin.recall import Recall
from sapwood.envs.splits import generated

KEEP = "Keep a word."
MOST_LINES = 3


class Copying(Env):
    """A request for a memory. The old one will do, or any line's last word, and the reference draws one."""

    instructions, kept = KEEP, ""

    def tasks(self) -> Iterator[Task]:
        return generated(lambda rng: {"seed": rng.randrange(1 << 30)}, 2000)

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
