"""An environment that notes on its host's own disk when it is at work there."""

import time
from pathlib import Path

from sapwood import Action, Env, Step, Task


class Parity(Env):
    accepts_cut_replies = True

    def __init__(self, journal: str, judge_url: str = "") -> None:
        self._journal = Path(journal)

    def tasks(self) -> list[Task]:
        return [Task(str(number), {"number": number}, "train") for number in range(32)]

    def reset(self, task: Task, seed: int) -> str:
        return f"Say something about {task.data['number']}."

    def step(self, action: Action) -> Step:
        self._journal.touch()
        time.sleep(0.5)
        self._reply = action.text
        return Step("", done=True)

    def verify(self, task: Task) -> float:
        return len(self._reply) % 2
