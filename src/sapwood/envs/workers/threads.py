"""Within a worker: noticing that a call fails for being off the main thread, even if it hides the error.

Many graders catch every exception and score a wrong answer. Only a trace function sees what they catch.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sapwood.envs.user_code import is_the_users

_MAX_MESSAGE = 300  # characters that are searched
# As from `signal.signal`, `asyncio.get_event_loop`, and a loop that two threads run at once.
_NEEDS_MAIN = re.compile(r"main thread|event loop in thread|event loop is already running", re.IGNORECASE)
# As from SQLite, Playwright and asyncio's locks.
_BOUND = re.compile(r"(same|different|another) thread|different (event )?loop", re.IGNORECASE)


@dataclass
class Signs:
    needs_main_thread: bool = False
    has_bound_objects: bool = False  # they belong to the thread that made them, which may be an episode's


class _Watchers(threading.local):
    count = 0  # async calls overlap on one thread


_signs: ContextVar[Signs | None] = ContextVar("signs", default=None)
_watchers = _Watchers()


@contextlib.contextmanager
def watched(signs: Signs) -> Iterator[None]:
    _signs.set(signs)
    _watchers.count += 1
    sys.settrace(_on_call)
    try:
        yield
    finally:
        _watchers.count -= 1
        if not _watchers.count:
            sys.settrace(None)


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    frame.f_trace_lines = False
    return _on_event


def _on_event(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "exception" and (signs := _signs.get()):
        _read(argument[1], frame, signs)
    return _on_event


def _read(error: BaseException, frame: FrameType, signs: Signs) -> None:
    if isinstance(error, AttributeError):
        # Libraries ask for what a thread lacks in order to make it.
        is_local = issubclass(type(error.obj), threading.local)
        signs.needs_main_thread |= is_local and is_the_users(frame.f_code.co_filename)
    elif error.args and isinstance(message := error.args[0], str):
        signs.has_bound_objects |= bool(_BOUND.search(message, 0, _MAX_MESSAGE))
        signs.needs_main_thread |= bool(_NEEDS_MAIN.search(message, 0, _MAX_MESSAGE))
        signs.needs_main_thread |= signs.has_bound_objects
