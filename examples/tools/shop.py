"""Typed methods as tools. Each episode gets a new Shop, so its state is fresh."""

import itertools
import random

from sapwood import Task, ToolCall, ToolEnv, tool

GOODS = "bread butter cheese coffee eggs honey milk rice salt soap sugar tea".split()


class Shop(ToolEnv):
    def tasks(self) -> list[Task]:
        rng, pairs = random.Random(0), itertools.permutations(GOODS, 2)
        return [
            Task(f"{a}-{b}", dict(zip((a, b), rng.sample(range(1, 10), 2), strict=True))) for a, b in pairs
        ]

    def reset(self, task: Task, seed: int) -> str:
        self.prices, self.bought = task.data, None
        return "Buy {} or {}, whichever costs less.".format(*self.prices)

    @tool
    def price(self, item: str) -> str:
        """Look up what an item costs."""
        return f"{item} costs ${self.prices[item]}."

    @tool(ends=True)
    def buy(self, item: str) -> None:
        """Buy an item."""
        self.bought = item

    def verify(self, task: Task) -> float:
        return float(self.prices.get(self.bought) == min(self.prices.values()))

    def reference(self, task: Task) -> list[ToolCall]:
        looks = [ToolCall("price", {"item": item}) for item in task.data]
        return [*looks, ToolCall("buy", {"item": min(task.data, key=task.data.get)})]

    def examples(self) -> list[Task]:
        return [Task("first", {"jam": 4, "oil": 7}), Task("second", {"ham": 8, "figs": 3})]
