import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

REMEMBERED = 10_000


class Affinity(Generic[T]):
    """Deals groups to samplers in turn, and keeps each with the one whose cache has its tokens."""

    def __init__(self) -> None:
        self._homes: OrderedDict[str, T] = OrderedDict()
        self._turns = itertools.count()

    def home(self, group: str, samplers: Sequence[T]) -> T:
        if self._homes.get(group) not in samplers:
            self._homes[group] = samplers[next(self._turns) % len(samplers)]
        self._homes.move_to_end(group)
        if len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)
        return self._homes[group]
