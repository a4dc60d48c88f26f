"""Recording the plain arguments that functions get while the repository's own tests and doctests run."""

import contextlib
import doctest
import functools
import importlib
import inspect
import itertools
import sys
import unittest
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

from .forks import map_in_child, map_with_restarts
from .tracer import Aborted

MAX_EVENTS = 3000  # of one test: the first calls of a loop are as good as the rest
CALLS_PER_TEST = 3  # of each function
TEST_SECONDS = 0.1
FILE_SECONDS = 3.0
MAX_CHILDREN = 10  # for one file

# A plain value is small enough to be written out in a test.
MAX_ITEMS = 24
MAX_DEPTH = 4
MAX_CHARACTERS = 200
MAX_MAGNITUDE = 1e18


def capture_calls(files: list[tuple[str, str | None]], wanted: list[str]) -> list[Any]:
    """For each module, run the tests in the source that comes with it, or else its doctests."""

    def capture_file(file: tuple[str, str | None]) -> list[Any]:
        module, source = file
        tests = list(_doctests(module) if source is None else _tests(module, source))
        capture_test = functools.partial(_calls_in, set(wanted))
        calls_by_test = map_with_restarts(tests, capture_test, TEST_SECONDS, max_children=MAX_CHILDREN)
        return [call for calls in calls_by_test for call in calls or ()]

    return [map_in_child([file], capture_file, FILE_SECONDS)[0] or [] for file in files]


def _doctests(module: str) -> Iterator[Callable[[], object]]:
    def run(test: doctest.DocTest) -> None:
        for example in test.examples:
            with contextlib.suppress(Exception):
                exec(example.source, test.globs)

    for test in doctest.DocTestFinder().find(importlib.import_module(module)):
        yield functools.partial(run, test)


def _tests(module: str, source: str) -> Iterator[Callable[[], object]]:
    # This is enough of pytest for a file to load. Tests that need its fixtures do not run.
    sys.modules.setdefault("pytest", mock.MagicMock())
    namespace: dict[str, Any] = {"__name__": module}
    with contextlib.suppress(Exception):
        exec(compile(source, module, "exec"), namespace)
    for name, value in namespace.items():
        if isinstance(value, type) and issubclass(value, unittest.TestCase):
            for method in unittest.TestLoader().getTestCaseNames(value):
                yield value(method).debug
        elif name.startswith("test") and inspect.isfunction(value):
            yield value


def _calls_in(wanted: set[str], test: Callable[[], object]) -> list[Any]:
    workspace = sys.path[0] + "/"
    events = itertools.count()
    counts = Counter[str]()
    calls: list[Any] = []
    entered: set[FrameType] = set()  # a generator's frame is entered again, with other values

    def on_call(frame: FrameType, *_: Any) -> None:
        if next(events) > MAX_EVENTS:
            raise Aborted
        key = f"{frame.f_code.co_filename.removeprefix(workspace)}:{frame.f_code.co_qualname}"
        if key in wanted and counts[key] < CALLS_PER_TEST and frame not in entered:
            entered.add(frame)
            counts[key] += 1
            calls.append({"key": key, **_plain_arguments(frame)})

    sys.settrace(on_call)
    with contextlib.suppress(BaseException):
        test()
    sys.settrace(None)
    return calls


def _plain_arguments(frame: FrameType) -> dict[str, Any]:
    names, varargs, _, values = inspect.getargvalues(frame)
    named = {name: repr(values[name]) for name in names if name in values and _is_plain(values[name])}
    rest = values.get(varargs or "", ())
    return {"named": named, "rest": [*map(repr, rest)] if _is_plain(rest) else []}


def _is_plain(value: Any, depth: int = 0) -> bool:
    # Subclasses do not count, because their `repr` may not give them back.
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else value
        is_small = depth < MAX_DEPTH and len(value) <= MAX_ITEMS
        return is_small and all(_is_plain(item, depth + 1) for item in items)
    if kind in (str, bytes):
        return len(value) <= MAX_CHARACTERS
    if kind in (bool, int, float):
        return abs(value) < MAX_MAGNITUDE
    return value is None or kind is range
