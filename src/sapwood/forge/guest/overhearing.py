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

from .forks import each, in_child
from .watching import Refused

MAX_EVENTS = 3000  # of one test: the first calls of a loop are as good as the rest
MAX_ITEMS = 24
CALLS_PER_TEST = 3
TEST_SECONDS = 0.1
FILE_SECONDS = 3.0
MAX_DEATHS = 10


def overhear(files: list[tuple[str, str | None]], wanted: list[str]) -> list[Any]:
    """For each module: from the tests in the source that comes with it, or else from its doctests."""

    def listen(file: tuple[str, str | None]) -> list[Any]:
        module, source = file
        tests = list(_doctests(module) if source is None else _tests(module, source))
        heard = each(tests, functools.partial(_calls_in, set(wanted)), TEST_SECONDS, deaths=MAX_DEATHS)
        return [call for calls in heard for call in calls or ()]

    return [in_child([file], listen, FILE_SECONDS)[0] or [] for file in files]


def _doctests(module: str) -> Iterator[Callable[[], object]]:
    def run(test: doctest.DocTest) -> None:
        for example in test.examples:
            with contextlib.suppress(Exception):
                exec(example.source, test.globs)

    for test in doctest.DocTestFinder().find(importlib.import_module(module)):
        yield functools.partial(run, test)


def _tests(name: str, source: str) -> Iterator[Callable[[], object]]:
    # Enough of pytest for a file to load. Tests that need its fixtures do not run.
    sys.modules.setdefault("pytest", mock.MagicMock())
    names: dict[str, Any] = {"__name__": name}
    with contextlib.suppress(Exception):
        exec(compile(source, name, "exec"), names)
    for label, value in names.items():
        if isinstance(value, type) and issubclass(value, unittest.TestCase):
            yield from (case.debug for case in map(value, unittest.TestLoader().getTestCaseNames(value)))
        elif label.startswith("test") and inspect.isfunction(value):
            yield value


def _calls_in(wanted: set[str], test: Callable[[], object]) -> list[Any]:
    home, events, counts = sys.path[0] + "/", itertools.count(), Counter[str]()
    calls: list[Any] = []
    begun: set[FrameType] = set()  # a generator is entered again with other values

    def note(frame: FrameType, *_: Any) -> None:
        if next(events) > MAX_EVENTS:
            raise Refused
        key = f"{frame.f_code.co_filename.removeprefix(home)}:{frame.f_code.co_qualname}"
        if key in wanted and counts[key] < CALLS_PER_TEST and frame not in begun:
            begun.add(frame)
            counts[key] += 1
            found = inspect.getargvalues(frame)
            plain = {n: repr(found.locals[n]) for n in found.args if _is_plain(found.locals.get(n, ...))}
            rest = found.locals.get(found.varargs or "", ())
            calls.append({"key": key, "named": plain, "rest": [*map(repr, rest)] if _is_plain(rest) else []})

    sys.settrace(note)
    with contextlib.suppress(BaseException):
        test()
    sys.settrace(None)
    return calls


def _is_plain(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else value
        return depth < 4 and len(value) <= MAX_ITEMS and all(_is_plain(item, depth + 1) for item in items)
    if type(value) in (str, bytes):
        return len(value) <= 200
    return value is None or type(value) is range or (type(value) in (bool, int, float) and abs(value) < 1e18)
