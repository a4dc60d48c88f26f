"""Routes requests among several samplers so that their prefix caches are hit."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_GROUPS = 10_000  # beyond which the least recently used is forgotten


class Affinity(Generic[T]):
    """Assigns groups to samplers round-robin, and keeps each with the one whose cache has its tokens."""

    def __init__(self) -> None:
        self._assigned: OrderedDict[str, T] = OrderedDict()
        self._counter = itertools.count()

    def route(self, group: str, samplers: Sequence[T]) -> T:
        if self._assigned.get(group) not in samplers:  # the group is new, or its sampler has died
            self._assigned[group] = samplers[next(self._counter) % len(samplers)]
        self._assigned.move_to_end(group)
        if len(self._assigned) > MAX_GROUPS:
            self._assigned.popitem(last=False)
        return self._assigned[group]
