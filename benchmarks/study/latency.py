"""Environments that are slow, as real tools are."""

import asyncio
import random

from sapwood import Action, Step, Task
from sapwood.tasks.directory import Directory

LONGEST_SECONDS = 20.0


class SlowDirectory(Directory):
    """In training, a search takes a log-normal time with this `median`, and `spread` as its sigma."""

    def __init__(self, median: float = 0.05, spread: float = 1.5) -> None:
        super().__init__()
        self.median, self.spread = median, spread

    def reset(self, task: Task, seed: int) -> str:
        self.rng, self.is_slow = random.Random(seed), task.split == "train" and "example" not in task.id
        return super().reset(task, seed)

    async def step(self, action: Action) -> Step:
        if self.is_slow and action.calls[0].name == "search":
            await asyncio.sleep(min(LONGEST_SECONDS, self.median * self.rng.lognormvariate(0, self.spread)))
        return super().step(action)
