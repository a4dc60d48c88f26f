from dataclasses import dataclass

from sapwood import Ask, Credited, Env, Role, Score, Step, Task, Team
from sapwood.evolve import Proposal


class Lock(Env):
    """It opens to `a`, so many times in a row."""

    def __init__(self, length: int = 2):
        self.length = length

    def tasks(self):
        splits = ["train"] * 4 + ["dev"] * 4 + ["validation"] * 8 + ["test"] * 2
        return [Task(str(n), {"n": n}, split) for n, split in enumerate(splits)]

    def reset(self, task, seed):
        self.said = []
        return f"Lock {task.id}"

    def allowed_actions(self):
        return ["a", "b"]

    def step(self, action):
        self.said.append(action.text)
        return Step("Next", done=action.text == "b" or len(self.said) == self.length)

    def verify(self, task):
        return float(self.said == self.reference(task))

    def reference(self, task):
        return ["a"] * self.length


class Pennies(Team):
    roles = {"even": Role("Match."), "odd": Role("Differ.")}

    def tasks(self):
        return [Task(str(n), {"n": n}, "train" if n < 4 else "test") for n in range(6)]

    def play(self, task, seed):
        self.same = False
        first, second = yield [Ask(role, f"Toss {task.id}", options=["h", "t"]) for role in self.roles]
        self.same = first.text == second.text

    def verify(self, task):
        return Score(float(self.same), own={"odd": float(not self.same)})


@dataclass
class Counting:
    """A credit rule whose advantages depend on its state."""

    calls: int = 0

    def __call__(self, groups):
        self.calls += 1
        return [Credited(e, e.reward - 1 / self.calls) for group in groups for e in group.episodes]


def in_turn(evidence):
    if evidence.step == 0:
        yield Proposal("Take larger steps.", settings={"learner.lr": 0.06})
    else:
        yield Proposal("Practise the last move.", layers=[{"kind": "start", "leave": 1}])
        yield Proposal("Leave one out.", settings={"algorithm.credit": "rloo"})
