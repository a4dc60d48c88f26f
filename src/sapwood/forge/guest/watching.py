"""What the original does during a call: the lines it runs, whom it calls, and whether it looks outside."""

import contextlib
import opcode
import os
import sys
from collections.abc import Iterable, Sized
from types import FrameType, ModuleType
from typing import Any

from .observing import Subject, state

MAX_EVENTS = 20_000
MAX_OUTCOME = 600
PRIVATE_DEPTH = 3
_OUTSIDE = {"time", "posix", "_socket", "select", "pwd", "grp", "gc", "resource", "_locale"}
_OUTSIDE_NAMES = {"now", "utcnow", "today", "open", "input", "_getframe", "random", "getrandbits"}
_HARMFUL = ("os.", "shutil.", "subprocess.", "socket.", "ctypes.", "signal.")
_HARMLESS = ("os.listdir", "os.scandir")
_NO_BEHAVIOUR = (AssertionError, NotImplementedError)


class Refused(BaseException):
    pass


def forbid_changes() -> None:
    """Made-up arguments must not spoil the files that the next call needs. The sandbox is the real wall."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or (event.startswith(_HARMFUL) and event not in _HARMLESS):
            raise Refused

    sys.dont_write_bytecode = True
    sys.addaudithook(audit)


def attributes(value: Any) -> dict[str, Any]:
    found = None
    with contextlib.suppress(Exception):
        found = None if callable(value) and hasattr(value, "__name__") else object.__getstate__(value)
    parts: Any = found if isinstance(found, tuple) else [found]  # a pair, if there are slots
    return {name: inner for part in parts for name, inner in (part or {}).items()}


def private_state(value: Any, depth: int = 0) -> list[Any]:
    """What `show` leaves out of an object."""
    if depth > PRIVATE_DEPTH or isinstance(value, ModuleType):
        return []
    named, items = attributes(value), value.values() if type(value) is dict else ()
    inside = [*named.values(), *(value if type(value) in (list, tuple) else items)]
    own = [(name, state(inner)) for name, inner in named.items() if name.startswith("_")]
    return own + [found for inner in inside if (found := private_state(inner, depth + 1))]


class Watch:
    def __init__(self, subject: Subject, spans: list[list[int]]) -> None:
        self.subject, self.file, self.home = subject, subject.module.__file__, sys.path[0] + "/"
        self.own_lines = {line for start, end in spans for line in range(start, end + 1)}

    def __call__(self, call: list[str]) -> dict[str, Any]:
        self.lines: set[int] = set()
        self.callees: set[str] = set()
        self.events, self.fault = 0, ""
        self.receiver: Any = None
        self.before: list[Any] = []
        sys.settrace(self.on_call)
        sys.setprofile(self.on_event)
        try:
            outcome = self.subject.observe(call, self.find if call[0] else None)
        except BaseException:
            outcome, self.fault = "", self.fault or "outside"
        finally:
            sys.setprofile(None)
            sys.settrace(None)
        if not self.lines or (self.subject.error and not self.was_meant(self.subject.error)):
            self.fault = self.fault or "error"
        if not 0 < len(outcome) <= MAX_OUTCOME:
            self.fault = self.fault or "opaque"
        if not self.fault and not self.subject.error and self.changed_unseen(outcome):
            self.fault = "private"
        return {
            "outcome": "" if self.fault else outcome,
            "fault": self.fault,
            "lines": sorted(self.lines),
            "callees": sorted(self.callees),
        }

    def find(self, receiver: Any) -> Any:
        """Looking at the object is no part of the call."""
        sys.setprofile(None)
        sys.settrace(None)
        self.receiver, self.before = receiver, private_state(receiver)
        sys.settrace(self.on_call)
        sys.setprofile(self.on_event)
        return self.subject.own(receiver)

    def changed_unseen(self, outcome: str) -> bool:
        """A solution that forgot such a change would pass. A collection shows it in its items."""
        is_collection = isinstance(self.receiver, Iterable) and isinstance(self.receiver, Sized)
        if is_collection and ", and self becomes " in outcome:
            return False
        return private_state(self.receiver) != self.before

    def on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_filename.startswith(self.home):
            self.callees.add(f"{code.co_filename.removeprefix(self.home)}:{code.co_qualname}")
        return self.on_line if self.is_own(frame) else None

    def on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.lines.add(frame.f_lineno)
        return self.on_line

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        self.events += 1
        if self.events > MAX_EVENTS:
            self.fault = "slow"
            raise Refused
        if event == "c_call":
            home, name = function.__self__, function.__name__
            is_outside = isinstance(home, ModuleType) and home.__name__ in _OUTSIDE and name != "fspath"
            if is_outside or name in _OUTSIDE_NAMES:
                self.fault = "outside"

    def is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == self.file and frame.f_lineno in self.own_lines

    def was_meant(self, error: BaseException) -> bool:
        """Only an error that the function raises in so many words is part of its behaviour."""
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        if not last or isinstance(error, _NO_BEHAVIOUR) or not self.is_own(last.tb_frame):
            return False
        return last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
