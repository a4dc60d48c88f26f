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

from .checker import agree
from .forks import map_in_child, map_with_restarts
from .observer import Subject, private_output
from .reversed_sets import reverse_sets
from .tracer import CallTracer, forbid_side_effects

IMPORT_SECONDS = 3.0
CALL_SECONDS = 0.05
MAX_CHILDREN = 6  # for one list of calls
MAX_CHILDREN_FOR_SUBSTITUTES = 24
MAX_ERROR_CHARACTERS = 200
# A function of the same name in one of these would be an answer that needs no writing.
_COMMON_MODULES = "builtins itertools functools operator math heapq bisect statistics string textwrap os.path"

Test = tuple[list[str], str]  # a call, and its outcome
Substitute = tuple[str, Callable[[Any], Any]]  # a function's name, and how to get it from a call's receiver


def try_imports(modules: list[str]) -> list[Any]:
    """For each module, say why it cannot be imported, and which functions run when it is."""
    workspace = sys.path[0] + "/"

    def try_import(name: str) -> dict[str, Any]:
        ran = set()
        error = ""

        def on_call(frame: FrameType, *_: Any) -> None:
            code = frame.f_code
            if code.co_filename.startswith(workspace):
                ran.add(f"{code.co_filename.removeprefix(workspace)}:{code.co_qualname}")

        sys.settrace(on_call)
        try:
            file = getattr(importlib.import_module(name), "__file__", "")
            if name in sys.stdlib_module_names and not file.startswith(workspace):
                error = f"the standard library's {name} is imported in its place"
        except BaseException as failure:
            error = f"{type(failure).__name__}: {failure}"[:MAX_ERROR_CHARACTERS]
        sys.settrace(None)
        return {"error": error, "ran": sorted(ran)}

    return list(map_with_restarts(modules, try_import, IMPORT_SECONDS, max_children=len(modules)))


class Experiments:
    """The experiments on one function. `spans` has the first and last line of it and of each helper."""

    def __init__(
        self, module: str, owner: str, name: str, imports: list[str], spans: list[list[int]]
    ) -> None:
        self.subject = Subject(module, name, imports)
        self.owner = owner
        self.spans = spans

    def record(self, calls: list[list[str]]) -> list[Any]:
        """Trace the original through each call."""
        return _map_calls(calls, CallTracer(self.subject, self.spans), forbid_side_effects)

    def repeat(self, calls: list[list[str]], source: str) -> list[Any]:
        """Return the outcomes as they are, and then with the calls and all sets in the opposite order."""

        def use_reversed_sets() -> None:
            self._install(source)
            reverse_sets(self.subject.namespace)

        forwards = _map_calls(calls, self.subject.observe, forbid_side_effects)
        backwards = _map_calls(calls[::-1], self.subject.observe, use_reversed_sets)
        return [forwards, backwards[::-1]]

    def run_tests(self, tests: list[Test], sources: list[str], seconds: float) -> list[Any]:
        """For each version of the function, count the tests that it passes before one fails."""
        _ = self._functions  # found once here, and not again in each child

        def passes(test: Test) -> bool:
            call, expected = test
            return agree(self.subject.observe(call), expected)

        results = []
        for source in sources:
            install = functools.partial(self._install, source)
            verdicts = map_in_child(tests, passes, seconds, prepare=install, until=lambda passed: not passed)
            results.append({"passed": verdicts.count(True), "died": None in verdicts})
        return results

    def find_equivalents(self, tests: list[Test], stub: str) -> list[str]:
        """Name the other functions in reach that pass all the tests once this one is a stub."""

        def passes(substitute: Substitute) -> bool:
            _, look_up = substitute
            return all(agree(self.subject.observe(call, look_up), expected) for call, expected in tests)

        substitutes = list(self._other_methods() if self.owner else self._other_functions())
        verdicts = map_with_restarts(
            substitutes,
            passes,
            CALL_SECONDS,
            max_children=MAX_CHILDREN_FOR_SUBSTITUTES,
            prepare=lambda: self._install(stub),
        )
        return [name for (name, _), passed in zip(substitutes, verdicts, strict=True) if passed]

    def _other_methods(self) -> Iterator[Substitute]:
        classes = getattr(self.subject.module, self.owner).__mro__[:-1]  # all but `object`
        for kind in classes:
            for name, method in vars(kind).items():
                if callable(method):
                    yield f"{kind.__name__}.{name}", functools.partial(_bind, method)

    def _other_functions(self) -> Iterator[Substitute]:
        workspace = sys.path[0] + "/"
        by_id: dict[int, tuple[str, Any]] = {}  # so that a function with several names is tried once
        for module_name, module in list(sys.modules.items()):
            if str(getattr(module, "__file__", "")).startswith(workspace):
                for name, value in vars(module).items():
                    if callable(value):
                        by_id[id(value)] = f"{module_name}.{name}", value
        for module_name in _COMMON_MODULES.split():
            namesake = getattr(importlib.import_module(module_name), self.subject.name, None)
            if namesake:
                by_id[id(namesake)] = f"{module_name}.{self.subject.name}", namesake
        for name, function in by_id.values():
            yield name, functools.partial(_ignore_receiver, function)

    @functools.cached_property
    def _functions(self) -> list[FunctionType]:
        """The unit's function objects wherever they are held, so that a new body reaches aliases too."""
        return [
            function
            for function in gc.get_objects()
            if type(function) is FunctionType
            and function.__code__.co_filename == self.subject.module.__file__
            and any(start <= function.__code__.co_firstlineno <= end for start, end in self.spans)
        ]

    def _install(self, source: str) -> None:
        """Give the unit's functions the bodies in `source`, for the rest of this process."""
        new_codes = {code.co_qualname: code for code in _nested_codes(compile(source, "version", "exec"))}
        for function in self._functions:
            name = function.__code__.co_qualname
            if "<locals>" not in name and name in new_codes:
                function.__code__ = new_codes[name]
        forbid_side_effects()


def _map_calls(
    calls: list[list[str]], work: Callable[[list[str]], Any], prepare: Callable[[], object]
) -> list[Any]:
    return list(map_with_restarts(calls, work, CALL_SECONDS, max_children=MAX_CHILDREN, prepare=prepare))


def _bind(method: Any, receiver: Any) -> Any:
    return functools.partial(method, receiver)


def _ignore_receiver(function: Any, _: Any) -> Any:
    return function


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_codes(constant)


_BY_REQUEST: dict[str, Callable[..., Any]] = {
    "record": Experiments.record,
    "repeat": Experiments.repeat,
    "run_tests": Experiments.run_tests,
    "find_equivalents": Experiments.find_equivalents,
}


def main() -> None:
    """Read one request from standard input, and write the reply to standard output, both as JSON."""
    experiment, subject, arguments = json.load(sys.stdin)
    output = private_output()
    sys.path[0] = os.getcwd()  # noqa: PTH109 (pathlib is slow to import)
    if experiment == "try_imports":
        reply = try_imports(*arguments)
    elif experiment == "capture_calls":
        from .call_capture import capture_calls  # its imports are slow

        reply = capture_calls(*arguments)
    else:
        reply = _BY_REQUEST[experiment](Experiments(**subject), *arguments)
    with contextlib.closing(output):
        json.dump(reply, output)
    os._exit(0)  # a normal exit would wait for any threads that the repository has left running
