"""Making a call, and writing its outcome as a text that holds nothing incidental.

The same code records the original and observes a solution. As a program, it is the process that a hidden
test starts: it is told the calls, and never what they should give.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import islice
from typing import Any

MAX_ITEMS = 40  # taken from an iterator, which may have no end
MAX_DEPTH = 8
DIGITS = 9
MAX_EXACT_FLOAT = 1e15  # a whole float below this is written as the integer that it equals
# The standard modules whose objects have a complete and stable `repr`.
BY_REPR = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}


class Opaque(BaseException):
    """A value cannot be compared without looking at its internals."""


def show(value: Any, depth: int = 0, *, consume: bool = True) -> str:
    """Write a value so that values which behave alike give the same text. Raises `Opaque` if it cannot.

    An iterator is read only if `consume` is true.
    """

    def show_inner(item: Any) -> str:
        return show(item, depth + 1, consume=consume)

    def show_all(items: Iterable[Any]) -> str:
        return ", ".join(map(show_inner, items))

    kind = type(value)
    if depth > MAX_DEPTH:
        raise Opaque

    if value is None or kind in (bool, int, str, bytes, bytearray, range, slice):
        return repr(value)
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < MAX_EXACT_FLOAT
        return repr(int(value)) if is_whole else f"{value:.{DIGITS}g}"
    if isinstance(value, complex):
        return f"complex({show_inner(round(value.real, DIGITS))}, {show_inner(round(value.imag, DIGITS))})"
    if kind.__module__.partition(".")[0] in BY_REPR:
        return repr(value)
    for base in (int, str, bytes):  # a subclass counts as its plain value
        if isinstance(value, base):
            return base.__repr__(value)

    if isinstance(value, Mapping):
        pairs = [f"{show_inner(key)}: {show_inner(item)}" for key, item in list(value.items())]
        return "{" + ", ".join(pairs if kind.__name__ == "OrderedDict" else sorted(pairs)) + "}"
    if isinstance(value, list):
        return f"[{show_all(value)}]"
    if isinstance(value, tuple):
        text = show_all(value)
        return f"({text},)" if len(value) == 1 else f"({text})"
    # A dict's keys count as a set. A set class of the repository's own may keep an order, and does not.
    if isinstance(value, set | frozenset) or (isinstance(value, Set) and kind.__module__ == "builtins"):
        return "{" + ", ".join(sorted(map(show_inner, value))) + "}" if value else "set()"
    if isinstance(value, Iterator):
        if not consume:
            return "iter(...)"
        items = [show_inner(item) for item in islice(value, MAX_ITEMS)]
        ellipsis = ", ..." if len(items) == MAX_ITEMS else ""
        return f"iter([{', '.join(items)}{ellipsis}])"

    if isinstance(value, type):
        return value.__name__
    # A solution could not know the name of a private or local class.
    if callable(value) or kind.__name__.startswith("_") or "<locals>" in kind.__qualname__:
        raise Opaque
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return f"{kind.__name__}([{show_all(value)}])"
    public = sorted(item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_"))
    if not public:
        raise Opaque
    attributes = ", ".join(f"{name}={show_inner(item)}" for name, item in public)
    return f"{kind.__name__}({attributes})"


def snapshot(value: Any) -> str | None:
    """Write a value without changing it, or return None if that cannot be done."""
    try:
        return show(value, consume=False)
    except (Exception, Opaque):
        return None


class Subject:
    """The function or method under test, and the names that its calls use."""

    def __init__(self, module: str, name: str, imports: Iterable[str]) -> None:
        self.module = importlib.import_module(module)
        self.name = name
        self.namespace: dict[str, Any] = {"_gather": lambda *args, **kwargs: (args, kwargs)}
        for statement in imports:
            with contextlib.suppress(Exception):  # only a call that needs it should fail
                exec(statement, self.namespace)
        self.error: BaseException | None = None  # what the last call raised

    def look_up(self, receiver: Any) -> Any:
        return getattr(receiver, self.name)

    def observe(self, call: list[str], look_up: Callable[[Any], Any] | None = None) -> str:
        """Make a call, and return its result or error with any change to an argument. "" means opaque.

        `look_up` takes the receiver, and gives a function to call in the subject's place.
        """
        receiver_source, arguments, chained = call
        self.error = None
        namespace = dict(self.namespace)
        try:
            receiver = eval(receiver_source, namespace) if receiver_source else self.module
            args, kwargs = eval(f"_gather({arguments})", namespace)
            inputs = {"self": receiver} if receiver_source else {}
            inputs |= {f"argument {number}": value for number, value in enumerate(args, 1)} | kwargs
            before = {label: snapshot(value) for label, value in inputs.items()}

            function = (look_up or self.look_up)(receiver)
            result = function(*args, **kwargs)
            if chained:
                result = eval(f"_result{chained}", namespace | {"_result": result})
            outcome = show(result)
        except Opaque:
            return ""
        except Exception as error:
            self.error = error
            public_names = (
                kind.__name__ for kind in type(error).__mro__ if not kind.__name__.startswith("_")
            )
            return "raises " + next(public_names)

        for label, value in inputs.items():
            if before[label] is not None:
                after = snapshot(value)
                if after != before[label]:
                    outcome += f", and {label} becomes {after}"
        return outcome


def private_output() -> Any:
    """Return a copy of standard output, and point the standard streams at /dev/null for all other code."""
    output = os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    return output


def main() -> None:
    job = eval(sys.stdin.read())  # the checker wrote it, before any of the solution has run
    output = private_output()
    sys.path.insert(0, os.getcwd())  # noqa: PTH109 (pathlib is slow to import)
    subject = Subject(job["module"], job["name"], job["imports"])
    for call in job["calls"]:
        print(ascii(subject.observe(call)), file=output, flush=True)


if __name__ == "__main__":
    main()
