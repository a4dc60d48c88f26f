"""Small programs on lists of digits, for the held-out tasks and the reference solutions."""

import itertools
import random
from collections.abc import Callable, Mapping
from typing import Any

from sapwood.tasks.programs.puzzles import Puzzle

_LISTS = [list(digits) for digits in itertools.permutations(range(1, 10), 3)]
_BODIES: Mapping[str, Callable[[list[int]], Any]] = {
    "x": lambda x: x,
    "x[0]": lambda x: x[0],
    "x[1]": lambda x: x[1],
    "x[-1]": lambda x: x[-1],
    "x[1:]": lambda x: x[1:],
    "x[:2]": lambda x: x[:2],
    "x[::-1]": lambda x: x[::-1],
    "x + [0]": lambda x: [*x, 0],
    "max(x)": max,
    "min(x)": min,
    "sorted(x)": sorted,
    "sum(x)": sum,
}


def sample(rng: random.Random, inputs: int) -> tuple[Puzzle, list[str]]:
    """Draw a puzzle with so many inputs, and return it with its outputs."""
    body = rng.choice(list(_BODIES))
    lists = rng.sample(_LISTS, inputs)
    puzzle = Puzzle(f"def f(x):\n    return {body}", tuple(map(repr, lists)))
    return puzzle, [repr(_BODIES[body](digits)) for digits in lists]
