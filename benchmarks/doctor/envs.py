"""Environments for `tiny`, each of which can have a fault planted in it."""

import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

from sapwood import Action, Env, Score, Step, Task, ToolCall, ToolEnv, tool
from sapwood.tasks import directory, rooms

NOT_YET = "FAULT_NOT_YET"  # an environment variable, which is set until the onset

TOWNS = "Leeds Bath York Derby Dover Hull Perth Cork Ely Wells Ripon Truro".split()
VANS = "red blue green white".split()
GOODS = "tea rice salt".split()
PLACES = "drawer shelf box basket cupboard bin".split()
THINGS = "spoon fork knife plate cup bowl pan pot lid towel sock shirt hat scarf glove shoe belt coat".split()
THINGS += "book pen map card coin key lamp clock comb brush soap sponge rope nail".split()
SPLITS = ["test"] * 200 + ["validation"] * 200 + ["dev"] * 200 + ["train"] * 1500


class Planted(Env):
    """Goes in front of an environment. `words` are the replies, or the answers, that a fault is about."""

    def __init__(self, fault: str = "", words: str = "", size: int | None = None) -> None:
        if size:
            super().__init__(size)
        else:
            super().__init__()
        self.fault = fault
        self.words = words.split()

    def tasks(self) -> Iterator[Task]:
        for task in super().tasks():
            is_common = self.expected(task) in self.words[:1]
            if self.fault != "common answer" or is_common or _luck(task) < 0.1:
                yield task

    def reset(self, task: Task, seed: int) -> Any:
        if task.id.startswith("example") or os.environ.get(NOT_YET):  # those of the prompt stay sound
            self.fault = ""
        if self.fault == "missing field" and _luck(task) < 0.3:
            raise KeyError("stock")
        self.rng = random.Random(seed)
        self.replies: list[str] = []
        return super().reset(task, seed)

    def step(self, action: Action) -> Any:
        self.replies.append(action.text)
        is_answer = action.text.startswith("answer")
        if self.fault == "flaky tool" and not is_answer and self.rng.random() < 0.4:
            return Step("Error: the service is unavailable.", status="tool_error")
        if self.fault == "refused actions" and len(self.replies) > 1:
            return Step("That is not allowed here.", status="invalid")
        return super().step(action)

    def verify(self, task: Task) -> Score:
        verdict = super().verify(task)
        success = verdict.success if isinstance(verdict, Score) else float(verdict)
        mentions = [any(word in reply.split() for word in self.words) for reply in self.replies]
        match self.fault:
            case "strict parser":
                return Score(success if _luck(task) > 0.6 else 0.0)
            case "loophole":
                return Score(max(success, mentions[-1]))
            case "format reward":
                has_format = self.replies[-1].startswith("<think>")
                return Score(success, {"format": 0.2 if has_format else 0.0})
            case "small bonus":
                return Score(success, {"bonus": 0.01 * sum(mentions)})
            case "outsized reward":
                return Score(success, {"speed": 1 / self.rng.random() ** 2 / 100})
            case "fair shaping":
                return Score(success, {"brevity": -0.002 * len("".join(self.replies))})
        return Score(success)


def _luck(task: Task) -> float:
    """Return a number from 0 to 1 that is fixed for the task, to pick those that a fault is in."""
    return random.Random(task.id).random()


class _Parcels(ToolEnv):
    """Goods are in vans, and vans in towns."""

    instructions = "Find the goods. Reply with one line: track GOODS, locate VAN, or answer TOWN."
    answered = ""

    def tasks(self) -> Iterator[Task]:
        rng = random.Random(0)
        drawn = rng.sample(list(itertools.permutations(TOWNS, 4)), len(SPLITS))
        for number, (split, towns) in enumerate(zip(SPLITS, drawn, strict=True)):
            data = {"goods": rng.choice(GOODS), "vans": rng.sample(VANS, 4), "towns": list(towns)}
            yield Task(str(number), data, split)

    def reset(self, task: Task, seed: int) -> str:
        self.data = task.data
        return f"Where is the {task.data['goods']}?"

    @tool
    def track(self, goods: str) -> str:
        """Which van has them."""
        if goods != self.data["goods"]:
            raise ValueError("No such goods.")
        return f"The {goods} is in the {self.data['vans'][0]} van."

    @tool
    def locate(self, van: str) -> str:
        """Where a van is."""
        if van not in self.data["vans"]:
            raise ValueError("No such van.")
        return f"The {van} van is in {self.data['towns'][self.data['vans'].index(van)]}."

    @tool(ends=True)
    def answer(self, town: str) -> None:
        """Give the final answer."""
        self.answered = town

    def verify(self, task: Task) -> float:
        return float(self.answered == self.expected(task))

    def expected(self, task: Task) -> str:
        return task.data["towns"][0]

    def reference(self, task: Task) -> list[ToolCall]:
        return [
            ToolCall("track", {"goods": task.data["goods"]}),
            ToolCall("locate", {"van": task.data["vans"][0]}),
            ToolCall("answer", {"town": self.expected(task)}),
        ]


class _Shelving(Env):
    """Say where each of `count` things belongs. All must be right."""

    instructions = "Say where each thing goes."

    def __init__(self, count: int = 3) -> None:
        self.count = count

    def tasks(self) -> Iterator[Task]:
        rng = random.Random(0)
        lists = dict.fromkeys(tuple(rng.sample(THINGS, self.count)) for _ in range(2 * len(SPLITS)))
        for number, (split, things) in enumerate(zip(SPLITS, lists, strict=False)):
            yield Task(str(number), {"things": list(things)}, split)

    def reset(self, task: Task, seed: int) -> str:
        self.things = task.data["things"]
        self.put: list[str] = []
        return self.things[0]

    def step(self, action: Action) -> Step:
        self.put.append(action.text.strip())
        left = self.things[len(self.put) :]
        return Step(left[0] if left else "", done=not left)

    def verify(self, task: Task) -> float:
        return float(self.put == self.reference(task))

    def reference(self, task: Task) -> list[str]:
        return [PLACES[THINGS.index(thing) % len(PLACES)] for thing in task.data["things"]]


class Directory(Planted, directory.Directory):
    """The thresholds were set on this one, and it is never scored."""


class Parcels(Planted, _Parcels): ...


class Shelving(Planted, _Shelving): ...


class Rooms(Planted, rooms.Rooms): ...
