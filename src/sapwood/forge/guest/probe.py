"""The experiments that the host asks for. Each runs in a new process, with a hash seed of its own."""

import contextlib
import functools
import gc
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from .backwards import reverse_sets
from .checker import agree
from .forks import each, in_child
from .observing import Subject, private_output
from .watching import Watch, forbid_changes

IMPORT_SECONDS = 3.0
CALL_SECONDS = 0.05
MAX_DEATHS = 6
_NAMESAKES = "builtins itertools functools operator math heapq bisect statistics string textwrap os.path"

Test = tuple[list[str], str]  # a call, and its outcome


def imports(modules: list[str]) -> list[Any]:
    """For each, why it cannot be imported, and the functions that run when it is."""

    def load(name: str) -> dict[str, Any]:
        home, ran, error = sys.path[0] + "/", set(), ""

        def note(frame: FrameType, *_: Any) -> None:
            if (code := frame.f_code).co_filename.startswith(home):
                ran.add(f"{code.co_filename.removeprefix(home)}:{code.co_qualname}")

        sys.settrace(note)
        try:
            file = getattr(importlib.import_module(name), "__file__", "")
            if name in sys.stdlib_module_names and not file.startswith(home):
                error = f"the standard library's {name} is imported in its place"
        except BaseException as failure:
            error = f"{type(failure).__name__}: {failure}"[:200]
        sys.settrace(None)
        return {"error": error, "ran": sorted(ran)}

    return list(each(modules, load, IMPORT_SECONDS, deaths=len(modules)))


class Experiments:
    def __init__(
        self, module: str, owner: str, name: str, imports: list[str], spans: list[list[int]]
    ) -> None:
        self.subject, self.owner, self.spans = Subject(module, name, imports), owner, spans

    def record(self, calls: list[list[str]]) -> list[Any]:
        watch = Watch(self.subject, self.spans)
        return list(each(calls, watch, CALL_SECONDS, deaths=MAX_DEATHS, prepare=forbid_changes))

    def repeat(self, calls: list[list[str]], source: str) -> list[Any]:
        """The outcomes as they are, and then with the calls and all sets in the opposite order."""

        def turn_round() -> None:
            self.install(source)
            reverse_sets(self.subject.names)

        run = functools.partial(each, work=self.subject.observe, seconds=CALL_SECONDS, deaths=MAX_DEATHS)
        return [list(run(calls, prepare=forbid_changes)), list(run(calls[::-1], prepare=turn_round))[::-1]]

    def challenge(self, tests: list[Test], sources: list[str], seconds: float) -> list[Any]:
        """For each version of the function, how many tests it passes before one fails."""
        _ = self.functions  # found once, and not in each child

        def passes(test: Test) -> bool:
            return agree(self.subject.observe(test[0]), test[1])

        verdicts = [
            in_child(
                tests, passes, seconds, prepare=functools.partial(self.install, s), until=lambda ok: not ok
            )
            for s in sources
        ]
        return [{"passed": verdict.count(True), "died": None in verdict} for verdict in verdicts]

    def twins(self, tests: list[Test], stub: str) -> list[str]:
        """The other functions in sight that pass all the tests once this one is gone."""

        def passes(rival: tuple[str, Callable[[Any], Any]]) -> bool:
            return all(agree(self.subject.observe(call, rival[1]), outcome) for call, outcome in tests)

        rivals = list(self.rivals())
        verdicts = each(
            rivals, passes, CALL_SECONDS, deaths=4 * MAX_DEATHS, prepare=lambda: self.install(stub)
        )
        return [name for (name, _), verdict in zip(rivals, verdicts, strict=True) if verdict]

    def rivals(self) -> Iterator[tuple[str, Callable[[Any], Any]]]:
        name = self.subject.name
        if self.owner:
            for kind in getattr(self.subject.module, self.owner).__mro__[:-1]:
                for label, method in vars(kind).items():
                    if callable(method):
                        yield f"{kind.__name__}.{label}", functools.partial(_bound, method)
            return
        found: dict[int, tuple[str, Any]] = {}
        for home, module in list(sys.modules.items()):
            if str(getattr(module, "__file__", "")).startswith(sys.path[0] + "/"):
                found |= {id(v): (f"{home}.{k}", v) for k, v in vars(module).items() if callable(v)}
        for home in _NAMESAKES.split():
            if namesake := getattr(importlib.import_module(home), name, None):
                found[id(namesake)] = f"{home}.{name}", namesake
        for label, function in found.values():
            yield label, functools.partial(lambda rival, _: rival, function)

    @functools.cached_property
    def functions(self) -> list[FunctionType]:
        """Wherever they are held, so that a new body reaches aliases and decorators too."""
        return [
            one
            for one in gc.get_objects()
            if type(one) is FunctionType
            and one.__code__.co_filename == self.subject.module.__file__
            and any(start <= one.__code__.co_firstlineno <= end for start, end in self.spans)
        ]

    def install(self, source: str) -> None:
        codes = {code.co_qualname: code for code in _codes(compile(source, "version", "exec"))}
        for function in self.functions:
            if "<locals>" not in (name := function.__code__.co_qualname) and name in codes:
                function.__code__ = codes[name]
        forbid_changes()


def _bound(method: Any, receiver: Any) -> Any:
    return functools.partial(method, receiver)


def _codes(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from _codes(inner)


def main() -> None:
    (experiment, subject, arguments), output = json.load(sys.stdin), private_output()
    sys.path[0] = os.getcwd()  # noqa: PTH109 (pathlib is slow to import)
    if experiment == "imports":
        result = imports(*arguments)
    elif experiment == "overhear":
        from .overhearing import overhear  # its imports are slow

        result = overhear(*arguments)
    else:
        result = getattr(Experiments(**subject), experiment)(*arguments)
    with contextlib.closing(output):
        json.dump(result, output)
    os._exit(0)  # whatever threads the repository has left running
