"""Environments and pieces of algorithms, as a user would write them."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

from sapwood import Credited, Env, Score, Step, Task, ToolEnv, tool


class Counter(Env):
    """Four turns, whose replies add up. Any model gets mixed rewards, and a fork must get the sum right."""

    accepts_cut_replies = True

    def __init__(self, drifts: bool = False):
        self.drifts = drifts

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 5 else "test") for n in range(7)]

    def reset(self, task, seed):
        self.total, self.turns = random.Random(seed).randrange(100), 0
        return f"hello {self.total}"

    def step(self, action):
        self.total, self.turns = self.total + sum(action.text.encode()), self.turns + 1
        return Step(str(next(_calls) if self.drifts else self.total))

    def verify(self, task):
        return Score(self.total % 2, assertions={"odd": self.total % 2 == 1, "played": self.turns > 0})

    def reference(self, task):
        return ["done"] * 2


_calls = itertools.count()


class Saved(Counter):
    def snapshot(self):
        return self.total, self.turns

    def restore(self, snapshot):
        self.total, self.turns = snapshot


class Guided(Saved):
    """Its reference solution always succeeds."""

    def verify(self, task):
        return float(self.turns == 2 or self.total % 2)


class Brittle(Counter):
    """Its verifier raises on every wrong answer."""

    def verify(self, task):
        return 1 / (self.total % 2)


class Mailer(ToolEnv):
    tasks = Counter.tasks

    def reset(self, task, seed):
        return "hello"

    @tool(irreversible=True)
    def send(self) -> None:
        """Send the letter."""

    def verify(self, task):
        return 0


class Mixed(Env):
    """Say the task's word. Some tasks cannot be solved, some take any word, and some need nothing."""

    accepts_cut_replies = True

    def tasks(self):
        kinds = ["sound"] * 4 + ["broken", "lax", "free"]
        listed = [Task(f"{kind}{n}", {"kind": kind, "word": f"w{n}"}) for n, kind in enumerate(kinds)]
        return [*listed, Task("test", {"kind": "sound", "word": "t"}, "test")]

    def reset(self, task, seed):
        self.said = None
        return "hello"

    def step(self, action):
        self.said = action.text
        return Step(done=True)

    def verify(self, task):
        passes = {"sound": self.said == task.data["word"], "lax": bool(self.said), "free": True}
        return float(passes.get(task.data["kind"], False))

    def reference(self, task):
        return [task.data["word"]]


@dataclass
class Counting:
    """A rule whose advantages depend on its state."""

    calls: int = 0

    def __call__(self, groups):
        self.calls += 1
        return [Credited(e, e.reward - 1 / self.calls) for group in groups for e in group.episodes]


class Undeclared:
    def __call__(self, groups):
        return []


def crashes(groups):
    raise KeyError("rank")


def too_few(groups):
    return [Credited(groups[0].episodes[0], [1.0] * 1000)]


def not_a_number(groups):
    return [Credited(groups[0].episodes[0], float("nan"))]


def bare_numbers(groups):
    return [1.0]


def misspelt(groups, gama):
    return []


def summed(tokens):
    return tokens.learner_logprobs.sum()


def first_turn(episode):
    return [float(at == 0) for at in range(len(episode.turns))]


def by_length(episode):
    return [len(turn.reply) for turn in episode.turns]


class Chooses(Counter):
    def allowed_actions(self):
        return ["again", "done"]

    def step(self, action):
        self.said = action.text
        return Step("again", done=action.text == "done")

    def verify(self, task):
        return float(self.said == "done")


class Careless(Counter):
    """Its state is a list, which it hands out and takes back as it is."""

    def reset(self, task, seed):
        self.said = []
        return "hello"

    def step(self, action):
        self.said.append(action.text)
        return Step("again", done=len(self.said) == 3)

    def verify(self, task):
        return 0

    def snapshot(self):
        return self.said

    def restore(self, snapshot):
        self.said = snapshot


class Unsteady(Counter):
    """It scores nothing while the file `outage` exists."""

    def __init__(self, outage: str):
        super().__init__()
        self.outage = Path(outage)

    def verify(self, task):
        return None if self.outage.exists() else super().verify(task)


def by_turn_returns(groups, values):
    return [Credited(episode, 1.0, episode.turn_rewards) for episode in groups[0].episodes]


def notes_a_word(groups, metrics):
    metrics["mine"] = "high"
    return []
