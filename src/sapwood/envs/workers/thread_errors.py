"""Notices that a call fails for being off the main thread, even if it hides the error.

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
class ThreadErrors:
    """What the exceptions of one call, caught or not, said about threads."""

    met_an_error: bool = False
    lacks_a_loop: bool = False  # it asked for this thread's event loop, and did not go on to make one
    has_bound_objects: bool = False  # they belong to the thread that made them, which may be an episode's

    @property
    def needs_main_thread(self) -> bool:
        return self.met_an_error or self.lacks_a_loop or self.has_bound_objects


class _Watchers(threading.local):
    count = 0  # async calls overlap on one thread


_thread_errors: ContextVar[ThreadErrors | None] = ContextVar("thread_errors", default=None)
_watchers = _Watchers()


@contextlib.contextmanager
def watch_thread_errors(thread_errors: ThreadErrors) -> Iterator[None]:
    """Trace the block, and note in `thread_errors` every exception that is about threads."""
    token = _thread_errors.set(thread_errors)
    _watchers.count += 1
    sys.settrace(_on_call)
    try:
        yield
    except Exception as error:
        _note_error(error, error.__traceback__, thread_errors)
        raise
    finally:
        _thread_errors.reset(token)
        _watchers.count -= 1
        if not _watchers.count:
            sys.settrace(None)


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    code = frame.f_code
    if code is _MAKES_A_LOOP:
        thread_errors = _thread_errors.get()
        if thread_errors:
            thread_errors.lacks_a_loop = False
    if not code.co_exceptiontable:  # it has no `try` or `with`, so it hides nothing
        return None
    # Only exceptions matter, and an event for each line would slow the call.
    frame.f_trace_lines = False
    return _on_event


def _on_event(frame: FrameType, event: str, argument: Any) -> Any:
    thread_errors = _thread_errors.get() if event == "exception" else None
    if thread_errors:
        _, error, trace = argument
        _note_error(error, trace, thread_errors)
    return _on_event


def _note_error(error: BaseException, trace: TracebackType | None, thread_errors: ThreadErrors) -> None:
    if isinstance(error, AttributeError):
        # Libraries ask for what a thread lacks in order to make it, so only the user's own code counts.
        if issubclass(type(error.obj), threading.local):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace)]
            thread_errors.met_an_error |= any(map(is_user_file, files[-1:]))
    elif error.args and isinstance(error.args[0], str):
        message = error.args[0]
        thread_errors.has_bound_objects |= bool(_BOUND.search(message, 0, _MAX_MESSAGE))
        thread_errors.met_an_error |= bool(_NEEDS_MAIN.search(message, 0, _MAX_MESSAGE))
        thread_errors.lacks_a_loop |= message.startswith(_NO_LOOP)
