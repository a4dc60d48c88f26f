"""The built-in worlds with one mistake each. A class's `kind` is its model-labelled cause.

The kinds are "data", "broken tool", "shallow tool", "task text" and "verifier".
"""

from benchmarks.worlds.faults import booking, mail, payments
from sapwood import World

FAULTS: list[type[World]] = [
    one
    for module in (booking, payments, mail)
    for one in vars(module).values()
    if isinstance(one, type) and one.__module__ == module.__name__
]

__all__ = ["FAULTS"]
