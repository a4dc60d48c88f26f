"""Sets that give their members in the opposite order. A result that changes with them is incidental."""

import sys
from collections.abc import Iterator
from typing import Any

_MAKING_SETS = (
    "copy union intersection difference symmetric_difference __or__ __and__ __sub__ __xor__".split()
)


def _backwards(plain: Any) -> type:
    class Lenient(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, plain)

    def members(self: Any) -> Iterator[Any]:
        return reversed(list(plain.__iter__(self)))

    def pop(self: Any) -> Any:
        self.remove(member := next(members(self), None))
        return member

    def keeping_kind(name: str) -> Any:
        def method(self: Any, *others: Any) -> Any:
            result = getattr(plain, name)(self, *others)
            return result if result is NotImplemented else type(self)(result)

        return method

    methods = {name: keeping_kind(name) for name in _MAKING_SETS} | {"__iter__": members}
    return Lenient(plain.__name__, (plain,), methods | ({"pop": pop} if plain is set else {}))


def reverse_sets(*namespaces: dict[str, Any]) -> None:
    """In these, and in every module of the workspace."""
    kinds = {"set": _backwards(set), "frozenset": _backwards(frozenset)}
    modules = [
        m for m in sys.modules.values() if str(getattr(m, "__file__", "")).startswith(sys.path[0] + "/")
    ]
    for names in (*namespaces, *map(vars, modules)):
        for name, kind in kinds.items():
            names.setdefault(name, kind)
