"""Sets that give their members in the opposite order. A result that changes with them is incidental."""

import sys
from collections.abc import Iterator
from typing import Any

_METHODS_THAT_MAKE_SETS = (
    "copy union intersection difference symmetric_difference __or__ __and__ __sub__ __xor__".split()
)


def reverse_sets(*namespaces: dict[str, Any]) -> None:
    """Shadow `set` and `frozenset` in these namespaces, and in every module of the workspace."""
    replacements = {"set": _reversed_subclass(set), "frozenset": _reversed_subclass(frozenset)}
    workspace = sys.path[0] + "/"
    modules = [
        module
        for module in sys.modules.values()
        if str(getattr(module, "__file__", "")).startswith(workspace)
    ]
    for namespace in (*namespaces, *map(vars, modules)):
        for name, replacement in replacements.items():
            namespace.setdefault(name, replacement)


def _reversed_subclass(base: Any) -> type:
    class AcceptsBase(type):
        """Keeps `isinstance(value, set)` true of a plain set once the name is shadowed."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, base)

    def members(self: Any) -> Iterator[Any]:
        return reversed(list(base.__iter__(self)))

    def pop(self: Any) -> Any:
        member = next(members(self), None)
        self.remove(member)  # raises KeyError if it is empty, as `set.pop` does
        return member

    def keeping_subclass(name: str) -> Any:
        def method(self: Any, *others: Any) -> Any:
            result = getattr(base, name)(self, *others)
            return result if result is NotImplemented else type(self)(result)

        return method

    methods = {name: keeping_subclass(name) for name in _METHODS_THAT_MAKE_SETS}
    methods["__iter__"] = members
    if base is set:
        methods["pop"] = pop
    return AcceptsBase(base.__name__, (base,), methods)
