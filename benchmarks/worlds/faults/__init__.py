"""The built-in worlds with one mistake each. A class's `kind` is its model-labelled cause.

The kinds are "data", "broken tool", "shallow tool", "task text" and "verifier".
"""

from types import ModuleType

from benchmarks.worlds.faults import booking, held_out, mail, payments
from sapwood import World


def _worlds_of(*modules: ModuleType) -> list[type[World]]:
    return [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]


DEVELOPED_ON = _worlds_of(booking, payments, mail)
HELD_OUT = _worlds_of(held_out)

__all__ = ["DEVELOPED_ON", "HELD_OUT"]
