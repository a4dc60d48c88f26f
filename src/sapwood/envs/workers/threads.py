"""Noticing that a call fails for being off the main thread, even if it hides the error.

Many graders catch every exception and score a wrong answer. Only a trace function sees what they catch.
"""

import asyncio
import contextlib
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from sapwood.core.user_code import is_user_file

_MAX_MESSAGE = 300  # characters that are searched
_NO_LOOP = "There is no current event loop in thread"
_MAKES_A_LOOP = asyncio.new_event_loop.__code__
# As from `signal.signal`, and a loop that two threads run at once.
_NEEDS_MAIN = re.compile(r"main thread|event loop is already running", re.IGNORECASE)
# As from SQLite, Playwright and asyncio's locks.
_BOUND = re.compile(r"(same|different|another) thread|different (event )?loop", re.IGNORECASE)


@dataclass
class Signs:
    met_an_error: bool = False
    lacks_a_loop: bool = False  # it asked for this thread's event loop, and did not go on to make one
    has_bound_objects: bool = False  # they belong to the thread that made them, which may be an episode's

    @property
    def needs_main_thread(self) -> bool:
        return self.met_an_error or self.lacks_a_loop or self.has_bound_objects


class _Watchers(threading.local):
    count = 0  # async calls overlap on one thread


_signs: ContextVar[Signs | None] = ContextVar("signs", default=None)
_watchers = _Watchers()


@contextlib.contextmanager
def watched(signs: Signs) -> Iterator[None]:
    token = _signs.set(signs)
    _watchers.count += 1
    sys.settrace(_on_call)
    try:
        yield
    except Exception as error:
        _read(error, error.__traceback__, signs)
        raise
    finally:
        _signs.reset(token)
        _watchers.count -= 1
        if not _watchers.count:
            sys.settrace(None)


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    code = frame.f_code
    if code is _MAKES_A_LOOP and (signs := _signs.get()):
        signs.lacks_a_loop = False
    if not code.co_exceptiontable:  # it has no `try` or `with`, so it hides nothing
        return None
    frame.f_trace_lines = False
    return _on_event


def _on_event(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "exception" and (signs := _signs.get()):
        _read(argument[1], argument[2], signs)
    return _on_event


def _read(error: BaseException, trace: TracebackType | None, signs: Signs) -> None:
    if isinstance(error, AttributeError):
        # Libraries ask for what a thread lacks in order to make it.
        if issubclass(type(error.obj), threading.local):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace)]
            signs.met_an_error |= any(map(is_user_file, files[-1:]))
    elif error.args and isinstance(message := error.args[0], str):
        signs.has_bound_objects |= bool(_BOUND.search(message, 0, _MAX_MESSAGE))
        signs.met_an_error |= bool(_NEEDS_MAIN.search(message, 0, _MAX_MESSAGE))
        signs.lacks_a_loop |= message.startswith(_NO_LOOP)
