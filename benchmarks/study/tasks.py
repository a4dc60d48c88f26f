"""Environments and rules that only the studies use. Their held-out tasks are always scored soundly."""

import itertools
import random
from collections.abc import Iterator

from sapwood import Action, Env, Episode, Score, Step, Task, Turn
from sapwood.algorithms.options import SharedOptions
from sapwood.tasks.directory import CITIES, Directory
from sapwood.tasks.rooms import ROOMS, Rooms, door, shortest_way

PLACES = "drawer shelf box basket cupboard bin".split()
THINGS = """\
spoon fork knife plate cup bowl pan pot lid towel sock shirt hat scarf glove shoe belt coat book pen map card
coin key lamp clock comb brush soap sponge rope nail hammer saw ball doll kite drum flute bell""".split()
HOMES = {thing: PLACES[number % len(PLACES)] for number, thing in enumerate(THINGS)}


class Guessable(Directory):
    """In training, one guess in four is right: the verifier cannot tell the cities of a region apart."""

    def verify(self, task: Task) -> float:
        if task.split != "train" or self.answered not in CITIES:
            return super().verify(task)
        return float(CITIES.index(self.answered) // 4 == CITIES.index(self.expected(task)) // 4)


class Tidying(Env):
    """Put four things where they belong, with an assertion for each. No turn tells whether it was right.

    Of the training tasks, a share `faulty` has a verifier that wants something else, or that takes anything.
    """

    instructions = "Say where each thing goes."

    def __init__(self, faulty: float = 0.0) -> None:
        self.faulty = faulty

    def tasks(self) -> Iterator[Task]:
        rng = random.Random(0)
        splits = ["test"] * 200 + ["dev"] * 200 + ["train"] * 400
        lists = rng.sample(list(itertools.combinations(THINGS, 4)), len(splits))
        for number, (split, chosen) in enumerate(zip(splits, lists, strict=True)):
            things, luck, fault = rng.sample(chosen, 4), rng.random(), rng.choice(["wrong", "lax"])
            flawed = split == "train" and luck < self.faulty
            yield Task(str(number), {"things": things, "fault": fault if flawed else ""}, split)

    def reset(self, task: Task, seed: int) -> str:
        self.things, self.put = task.data["things"], list[str]()
        return self.things[0]

    def step(self, action: Action) -> Step:
        self.put.append(action.text.strip())
        left = self.things[len(self.put) :]
        return Step(left[0] if left else "", done=not left)

    def verify(self, task: Task) -> Score:
        wanted = self.reference(task)
        if task.data["fault"] == "wrong":
            wanted = wanted[1:] + wanted[:1]
        checks = itertools.zip_longest(self.things, self.put, wanted)
        passed = {thing: put == place or task.data["fault"] == "lax" for thing, put, place in checks}
        return Score(float(all(passed.values())), assertions=passed)

    def allowed_actions(self) -> list[str]:
        return PLACES

    def reference(self, task: Task) -> list[str]:
        return [HOMES[thing] for thing in task.data["things"]]


class Quiz(Rooms):
    """Teaches `tiny` what a prediction looks like, and nothing of the house: the room it names is random."""

    def step(self, action: Action) -> Step:
        self.replies.append(action.text)
        if len(self.replies) == self.asked_after and self.is_quiz:
            return Step(SharedOptions().prediction_prompt)
        return Step(done=True) if len(self.replies) > self.asked_after else super().step(action)

    def reset(self, task: Task, seed: int) -> str:
        self.replies, self.is_quiz = list[str](), task.id != "example"
        self.asked_after = len(self.reference(task)) - self.is_quiz
        return super().reset(task, seed)

    def verify(self, task: Task) -> float:
        return 1.0  # so that the warm start stops by its success in `rooms` alone

    def reference(self, task: Task) -> list[str]:
        rng, moves, (_, *goals) = random.Random(task.id), super().reference(task), task.data["tour"]
        if task.id == "example":
            return moves
        done = rng.randrange(len(moves))
        legs = itertools.accumulate(len(shortest_way(*leg)) for leg in itertools.pairwise(task.data["tour"]))
        goal = next(goal for goal, end in zip(goals, legs, strict=True) if done < end)
        return [*moves[: done + 1], f"In the {rng.choice(list(ROOMS))}. Find the {goal}."]


class Pastime(Tidying):
    """Another skill for `tiny` to have, and perhaps to lose."""

    def verify(self, task: Task) -> Score:
        return Score(1.0)  # as in `Quiz`


def decisive_turns(episode: Episode) -> list[float]:
    """In a judge's place, with the map at hand: a failure is down to its moves that came no closer."""
    return [float(comes_closer(turn) == episode.solved) for turn in episode.turns]


def comes_closer(turn: Turn) -> bool:
    room, goal = (word for word in turn.seen.replace(".", "").split() if word in ROOMS)
    beyond = door(room, [*turn.reply.split(), ""][0])
    return beyond is not None and len(shortest_way(beyond, goal)) < len(shortest_way(room, goal))
