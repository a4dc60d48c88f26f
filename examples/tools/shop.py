"""Typed methods as tools. Each episode gets a new Shop, so its state is fresh."""

import itertools
import random

from sapwood import Task, ToolCall, ToolEnv, tool

GOODS = "bread butter cheese coffee eggs honey milk rice salt soap sugar tea".split()


class Shop(ToolEnv):
    def tasks(self) -> list[Task]:
        rng = random.Random(0)  # seeded, because the tasks must be the same in every run
        tasks = []
        for first, second in itertools.permutations(GOODS, 2):
            first_price, second_price = rng.sample(range(1, 10), 2)
            tasks.append(Task(f"{first}-{second}", {first: first_price, second: second_price}))
        return tasks

    def reset(self, task: Task, seed: int) -> str:
        """Start an episode, and return what the model sees first."""
        self.prices = task.data
        self.bought = None
        first, second = self.prices
        return f"Buy {first} or {second}, whichever costs less."

    # The model is shown each tool's name, parameters and docstring.

    @tool
    def price(self, item: str) -> str:
        """Look up what an item costs."""
        return f"{item} costs ${self.prices[item]}."

    @tool(ends=True)  # a call of it ends the episode
    def buy(self, item: str) -> None:
        """Buy an item."""
        self.bought = item

    def verify(self, task: Task) -> float:
        """Return the episode's reward, from the state in which it ended."""
        return float(self.prices.get(self.bought) == min(self.prices.values()))

    # The rest is optional.

    def reference(self, task: Task) -> list[ToolCall]:
        """Give a solution, with which `sapwood check` confirms that the task can be solved."""
        look_ups = [ToolCall("price", {"item": item}) for item in task.data]
        cheapest = min(task.data, key=task.data.get)
        return [*look_ups, ToolCall("buy", {"item": cheapest})]

    def examples(self) -> list[Task]:
        """Give tasks whose reference solutions go into the prompt as few-shot examples."""
        return [Task("first", {"jam": 4, "oil": 7}), Task("second", {"ham": 8, "figs": 3})]
