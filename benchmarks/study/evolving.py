"""Environments and a proposer for the studies of evolving environments."""

import random
from collections.abc import Iterator

from benchmarks.study.tasks import HOMES, PLACES, THINGS
from sapwood import Action, Env, Step, Task
from sapwood.chat.calls import as_reply
from sapwood.core.env import Opening
from sapwood.core.message import Message
from sapwood.envs.builtin.directory import Directory
from sapwood.envs.scripted import Exchange, Playthrough
from sapwood.evolve import Evidence, Proposal
from sapwood.rollout.imagination import asking, briefing

SPLITS = ["test"] * 200 + ["validation"] * 200 + ["dev"] * 100 + ["train"] * 1000


class Conveyor(Env):
    """Say where each of `count` things belongs. The first mistake jams it."""

    instructions = "Say where each thing goes."

    def __init__(self, count: int = 3) -> None:
        self.count = count

    def tasks(self) -> Iterator[Task]:
        rng = random.Random(0)
        lists = dict.fromkeys(tuple(rng.sample(THINGS, self.count)) for _ in range(2 * len(SPLITS)))
        for number, (split, things) in enumerate(zip(SPLITS, lists, strict=False)):
            yield Task(str(number), {"things": list(things)}, split)

    def reset(self, task: Task, seed: int) -> str:
        self.left = list(task.data["things"])
        return self.left[0]

    def step(self, action: Action) -> Step:
        if action.text.strip() != HOMES[self.left[0]]:
            return Step(done=True)
        self.left.pop(0)
        return Step(self.left[0] if self.left else "", done=not self.left)

    def verify(self, task: Task) -> float:
        return float(not self.left)

    def allowed_actions(self) -> list[str]:
        return PLACES

    def reference(self, task: Task) -> list[str]:
        return [HOMES[thing] for thing in task.data["things"]]


class Mimicry(Env):
    """Teaches `tiny` to play the directory from a recorded episode, as the plan `imagine` asks it to."""

    def tasks(self) -> Iterator[Task]:
        return Directory().tasks()

    def reset(self, task: Task, seed: int) -> Opening:
        self.recorded, self.said = _recorded(task), list[str]()
        first = asking(as_reply(self.recorded.exchanges[0].move, None), self.recorded.opening)
        return [
            {"role": m.speaker, "content": m.text}
            for m in (*briefing(Directory.tools, [self.recorded]), first)
        ]

    def step(self, action: Action) -> Step:
        self.said.append(action.text)
        asked = self.recorded.exchanges[len(self.said) : -1]
        return Step(as_reply(asked[0].move, None)) if asked else Step(done=True)

    def verify(self, task: Task) -> float:
        return float(self.said == self.reference(task))

    def reference(self, task: Task) -> list[str]:
        return [exchange.results[0] for exchange in _recorded(task).exchanges[:-1]]


def _recorded(task: Task) -> Playthrough:
    opening = (directory := Directory()).reset(task, 0)
    *searches, answer = directory.reference(task)
    exchanges = [Exchange(call, [directory.search(**call.arguments)], "ok") for call in searches]
    return Playthrough([Message.of("user", opening)], [*exchanges, Exchange(answer, [""], "ok")], done=True)


def at_random(evidence: Evidence) -> Iterator[Proposal]:
    """A layer of any kind that needs no words, whatever the model is weak at."""
    layers = [
        {"kind": "start", "leave": evidence.rng.randrange(1, evidence.moves)},
        {"kind": "errors", "rate": 0.2},
        {"kind": "link"},
        {"kind": "example"},
    ]
    yield Proposal("At random.", [evidence.rng.choice(layers) | {"share": evidence.recipe.evolve.share}])
