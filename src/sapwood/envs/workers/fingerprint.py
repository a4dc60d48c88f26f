"""Checks that a worker, which imports the user's code again, ends up with what the training process has.

Tasks, instructions and references come from the first import, and episodes from the second. If a file draws
its data at random, the two would not belong together.
"""

import functools
import hashlib
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.env import Env
from sapwood.core.task import Task, sample_tasks

SOLVED_TASKS = 4  # whose references are compared, as finding one may be slow
_MAX_DEPTH = 50

RandomState = tuple[Any, ...]


@dataclass(frozen=True)
class EnvFingerprint:
    """Hashes of the training process's copy of an environment, and the random states that it was made in."""

    before_import: RandomState  # of the module `random`
    before_tasks: RandomState
    digests: Mapping[str, str]

    def differences(self, env: Env, tasks: Sequence[Task]) -> list[str]:
        """The names of the parts in which a worker's copy differs."""
        return [name for name, digest in env_digests(env, tasks).items() if digest != self.digests[name]]


@functools.cache
def state_before_import(name: str) -> RandomState:
    """The random state when `name` was first asked for. A process imports a file once for all its runs."""
    return random.getstate()


def env_digests(env: Env, tasks: Sequence[Task]) -> dict[str, str]:
    """A hash of each part that episodes depend on. `tasks` are those that `env` lists itself."""
    tasks = sorted(tasks, key=lambda task: task.id)  # their order and their splits do not reach an episode
    solved = sample_tasks(tasks, SOLVED_TASKS)
    parts = {
        "tasks": [(task.id, task.data) for task in tasks],
        "instructions": [env.instructions],
        "tools": list(env.tools),
        "references": [
            _result_or_none(method, task) for task in solved for method in (env.reference, env.expected)
        ],
    }
    return {name: _Digests().of(values) for name, values in parts.items()}


def _result_or_none(method: Callable[[Task], Any], task: Task) -> Any:
    try:
        return method(task)
    except Exception:  # whatever needs it will say so
        return None


class _Digests:
    """Hashes that are the same in every process: without addresses, or the order of a set or a dict."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # as tasks may share a large value, or hold themselves

    def of(self, value: Any, depth: int = 0) -> str:
        if value is None or isinstance(value, str | bytes | float):
            return ascii(value)
        if isinstance(value, int):
            # `str` refuses a very large integer, and `hex` does not.
            return hex(value)
        if id(value) not in self._known:
            # The value is kept too, so that no other can get its id.
            self._known[id(value)] = (value, "")
            parts = self._parts(value, depth + 1) if depth < _MAX_DEPTH else []
            self._known[id(value)] = (value, hashlib.sha256(",".join(parts).encode()).hexdigest())
        return self._known[id(value)][1]

    def _parts(self, value: Any, depth: int) -> list[str]:
        if isinstance(value, Mapping):
            return sorted(f"{self.of(key, depth)}:{self.of(item, depth)}" for key, item in value.items())
        if isinstance(value, set | frozenset):
            return sorted(self.of(item, depth) for item in value)
        items = value if isinstance(value, list | tuple) else _pickled_state(value)
        return [self.of(item, depth) for item in items]


def _pickled_state(value: Any) -> list[Any]:
    """What pickle would store of an object: its name, or its arguments, its state and its items."""
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except Exception:
        return [getattr(value, "__qualname__", type(value).__qualname__)]
    if isinstance(reduced, str):
        return [reduced]
    # The parts are a constructor, its arguments, the state, and iterators over list items and dict items.
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
