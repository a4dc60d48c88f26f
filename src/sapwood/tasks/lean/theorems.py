"""Generated theorems of propositional logic. Each is built around its proof, with dead ends beside it."""

# ruff: noqa: RUF001

import random
from typing import Any

# `grind` or `simp_all` alone would prove them all.
PERMITTED = ("intro", "exact", "apply", "constructor", "left", "right")
ATOMS = "ABCDEFGHJKLMNPQRSTUVWXYZ"
# A shape lists what the proof does on its way from the goal to a fact. Each has a choice that can go wrong.
SHAPES = (
    ("apply",),
    ("or",),
    ("or", "apply"),
    ("apply", "apply"),
    ("intro", "apply"),
    ("intro", "or"),
    ("and", "apply"),
)


class _TheoremBuilder:
    """Grows a goal outwards from one fact, and collects the hypotheses that its proof needs."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.unused = rng.sample(ATOMS, len(ATOMS))
        self.fact = self.unused.pop()
        self.hypotheses = {f"h{self.fact}": self.fact}

    def wrap(self, rule: str, goal: str, proof: list[str]) -> tuple[str, list[str]]:
        """Return a goal from which one more rule leads to `goal`, and its proof."""
        new = self.unused.pop()
        goal_comes_first = self.rng.random() < 0.5
        match rule:
            case "apply":
                # Three hypotheses lead to the new goal, and two of them are dead ends.
                for premise in (goal, self.unused.pop(), self.unused.pop()):
                    self.hypotheses[f"{premise}_{new}"] = f"{premise} → {new}"
                return new, [f"apply {goal}_{new}", *proof]
            case "or" if goal_comes_first:
                return f"{goal} ∨ {new}", ["left", *proof]
            case "or":
                return f"{new} ∨ {goal}", ["right", *proof]
            case "and" if goal_comes_first:
                return f"{goal} ∧ {self.fact}", ["constructor", *proof, f"exact h{self.fact}"]
            case "and":
                return f"{self.fact} ∧ {goal}", ["constructor", f"exact h{self.fact}", *proof]
            case _:
                del self.hypotheses[f"h{self.fact}"]
                return f"{self.fact} → {goal}", [f"intro h{self.fact}", *proof]


def build(shape: tuple[str, ...], rng: random.Random) -> dict[str, Any]:
    """Return the data of a task whose proof has this shape."""
    builder = _TheoremBuilder(rng)
    goal = builder.fact
    proof = [f"exact h{builder.fact}"]
    for rule in reversed(shape):
        goal, proof = builder.wrap(rule, goal, proof)
    binders = [f"({name} : {claim})" for name, claim in builder.hypotheses.items()]
    rng.shuffle(binders)
    atoms = sorted(set(ATOMS) & set("".join([goal, *builder.hypotheses.values()])))
    statement = " ".join([f"example ({' '.join(atoms)} : Prop)", *binders, ":", goal])
    return {"statement": statement, "proof": proof, "permitted": list(PERMITTED)}


def draw(rng: random.Random) -> dict[str, Any]:
    return build(rng.choice(SHAPES), rng)
