"""Making a call, and putting what came of it into words that hold nothing incidental.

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
BY_REPR = {"datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid"}


class Opaque(BaseException):
    """A value that cannot be compared without looking at its internals."""


def show(value: Any, depth: int = 0, *, consume: bool = True) -> str:
    def inner(item: Any) -> str:
        return show(item, depth + 1, consume=consume)

    def listed(items: Iterable[Any]) -> str:
        return ", ".join(map(inner, items))

    kind = type(value)
    if depth > MAX_DEPTH:
        raise Opaque
    if value is None or kind in (bool, int, str, bytes, bytearray, range, slice):
        return repr(value)
    if isinstance(value, float):
        return repr(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.{DIGITS}g}"
    if isinstance(value, complex):
        return f"complex({inner(round(value.real, DIGITS))}, {inner(round(value.imag, DIGITS))})"
    if kind.__module__.partition(".")[0] in BY_REPR:
        return repr(value)
    for plain in (int, str, bytes):
        if isinstance(value, plain):
            return plain.__repr__(value)
    if isinstance(value, Mapping):
        pairs = [f"{inner(key)}: {inner(item)}" for key, item in list(value.items())]
        return "{" + ", ".join(pairs if kind.__name__ == "OrderedDict" else sorted(pairs)) + "}"
    if isinstance(value, list):
        return f"[{listed(value)}]"
    if isinstance(value, tuple):
        return f"({listed(value)}{',' * (len(value) == 1)})"
    if isinstance(value, set | frozenset) or (isinstance(value, Set) and kind.__module__ == "builtins"):
        return "{" + ", ".join(sorted(map(inner, value))) + "}" if value else "set()"
    if isinstance(value, Iterator):
        if not consume:
            return "iter(...)"
        items = [inner(item) for item in islice(value, MAX_ITEMS)]
        return f"iter([{', '.join(items)}{', ...' * (len(items) == MAX_ITEMS)}])"
    if isinstance(value, type):
        return value.__name__
    if callable(value) or kind.__name__.startswith("_") or "<locals>" in kind.__qualname__:
        raise Opaque
    if isinstance(value, Iterable) and hasattr(value, "__len__"):
        return f"{kind.__name__}([{listed(value)}])"
    public = sorted(item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith("_"))
    if not public:
        raise Opaque
    return f"{kind.__name__}({', '.join(f'{name}={inner(item)}' for name, item in public)})"


def state(value: Any) -> str | None:
    try:
        return show(value, consume=False)
    except (Exception, Opaque):
        return None


class Subject:
    """The function or method under test, and the names that its calls use."""

    def __init__(self, module: str, name: str, imports: Iterable[str]) -> None:
        self.module, self.name = importlib.import_module(module), name
        self.names: dict[str, Any] = {"_gather": lambda *given, **named: (given, named)}
        for statement in imports:
            with contextlib.suppress(Exception):  # a call that needs it fails
                exec(statement, self.names)
        self.error: BaseException | None = None

    def own(self, receiver: Any) -> Any:
        return getattr(receiver, self.name)

    def observe(self, call: list[str], find: Callable[[Any], Any] | None = None) -> str:
        receiver_source, arguments, then = call
        self.error, names = None, dict(self.names)
        try:
            receiver = eval(receiver_source, names) if receiver_source else self.module
            given, named = eval(f"_gather({arguments})", names)
            watched = {"self": receiver} if receiver_source else {}
            watched |= {f"argument {place}": value for place, value in enumerate(given, 1)} | named
            before = {label: state(value) for label, value in watched.items()}
            result = (find or self.own)(receiver)(*given, **named)
            outcome = show(eval(f"_result{then}", names | {"_result": result}) if then else result)
        except Opaque:
            return ""
        except Exception as error:
            self.error = error
            return "raises " + next(k.__name__ for k in type(error).__mro__ if not k.__name__.startswith("_"))
        for label, value in watched.items():
            if before[label] is not None and (after := state(value)) != before[label]:
                outcome += f", and {label} becomes {after}"
        return outcome


def private_output() -> Any:
    """Our standard output. Whatever else writes or reads from now on meets /dev/null."""
    output = os.fdopen(os.dup(1), "w")
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    return output


def main() -> None:
    job, output = eval(sys.stdin.read()), private_output()
    sys.path.insert(0, os.getcwd())  # noqa: PTH109 (pathlib is slow to import)
    subject = Subject(job["module"], job["name"], job["imports"])
    for call in job["calls"]:
        print(ascii(subject.observe(call)), file=output, flush=True)


if __name__ == "__main__":
    main()
