"""Tracing the original during a call: the lines it runs, whom it calls, and whether it uses the system."""

import contextlib
import opcode
import os
import sys
from collections.abc import Iterable, Sized
from types import FrameType, ModuleType
from typing import Any

from .observer import Subject, snapshot

MAX_EVENTS = 20_000
MAX_OUTCOME_CHARACTERS = 600
MAX_PRIVATE_DEPTH = 3

# A call of one of these C functions makes the result depend on the clock, on chance or on the system.
_IMPURE_MODULES = {"time", "posix", "_socket", "select", "pwd", "grp", "gc", "resource", "_locale"}
_IMPURE_FUNCTIONS = {"now", "utcnow", "today", "open", "input", "_getframe", "random", "getrandbits"}
_FORBIDDEN_EVENTS = ("os.", "shutil.", "subprocess.", "socket.", "ctypes.", "signal.")
_ALLOWED_EVENTS = ("os.listdir", "os.scandir")
# These say that a call is outside what the function is for.
_UNINTENDED_ERRORS = (AssertionError, NotImplementedError)


class Aborted(BaseException):
    """Ends a call. It is no `Exception`, so that the repository's own handlers let it through."""


def forbid_side_effects() -> None:
    """Keep made-up arguments from spoiling the files that the next call needs.

    This is no security boundary. The sandbox is.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        opens_for_writing = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if opens_for_writing or (event.startswith(_FORBIDDEN_EVENTS) and event not in _ALLOWED_EVENTS):
            raise Aborted

    sys.dont_write_bytecode = True  # or an import inside a call would count as a write
    sys.addaudithook(audit)


class CallTracer:
    """Makes a call of the original, and returns its outcome, or the fault that keeps it from being a test."""

    def __init__(self, subject: Subject, spans: list[list[int]]) -> None:
        self.subject = subject
        self.file = subject.module.__file__
        self.workspace = sys.path[0] + "/"
        self.own_lines = {line for start, end in spans for line in range(start, end + 1)}

    def __call__(self, call: list[str]) -> dict[str, Any]:
        self.lines: set[int] = set()
        self.callees: set[str] = set()
        self.events = 0
        self.fault = ""
        self.receiver: Any = None
        self.private_before: list[Any] = []

        has_receiver = bool(call[0])
        sys.settrace(self._on_call)
        sys.setprofile(self._on_profile_event)
        try:
            outcome = self.subject.observe(call, self._look_up_method if has_receiver else None)
        except BaseException:
            outcome = ""
            self.fault = self.fault or "outside"
        finally:
            sys.setprofile(None)
            sys.settrace(None)

        fault = self.fault or self._fault_of(outcome)
        return {
            "outcome": "" if fault else outcome,
            "fault": fault,
            "lines": sorted(self.lines),
            "callees": sorted(self.callees),
        }

    def _fault_of(self, outcome: str) -> str:
        error = self.subject.error
        if not self.lines or (error and not self._is_intended(error)):
            return "error"
        if not 0 < len(outcome) <= MAX_OUTCOME_CHARACTERS:
            return "opaque"
        if not error and self._has_hidden_change(outcome):
            return "private"
        return ""

    def _look_up_method(self, receiver: Any) -> Any:
        # Reading the receiver's state is no part of the call, so it is not traced.
        sys.setprofile(None)
        sys.settrace(None)
        self.private_before = _private_state(receiver)
        self.receiver = receiver
        sys.settrace(self._on_call)
        sys.setprofile(self._on_profile_event)
        return self.subject.look_up(receiver)

    def _has_hidden_change(self, outcome: str) -> bool:
        """Return whether the call changed state that no test sees, and that a solution could forget."""
        is_collection = isinstance(self.receiver, Iterable) and isinstance(self.receiver, Sized)
        if is_collection and ", and self becomes " in outcome:  # its items show the change
            return False
        return _private_state(self.receiver) != self.private_before

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if code.co_filename.startswith(self.workspace):
            self.callees.add(f"{code.co_filename.removeprefix(self.workspace)}:{code.co_qualname}")
        return self._on_line if self._is_own(frame) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            self.lines.add(frame.f_lineno)
        return self._on_line

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        # Unlike the trace function, the profile function also sees calls of C functions.
        self.events += 1
        if self.events > MAX_EVENTS:
            self.fault = "slow"
            raise Aborted
        if event == "c_call":
            owner = function.__self__
            name = function.__name__
            is_of_impure_module = isinstance(owner, ModuleType) and owner.__name__ in _IMPURE_MODULES
            if (is_of_impure_module and name != "fspath") or name in _IMPURE_FUNCTIONS:
                self.fault = "outside"

    def _is_own(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == self.file and frame.f_lineno in self.own_lines

    def _is_intended(self, error: BaseException) -> bool:
        """Only an error from one of the function's own `raise` statements is part of its behaviour."""
        innermost = error.__traceback__
        while innermost and innermost.tb_next:
            innermost = innermost.tb_next
        if not innermost or isinstance(error, _UNINTENDED_ERRORS) or not self._is_own(innermost.tb_frame):
            return False
        instruction = innermost.tb_frame.f_code.co_code[innermost.tb_lasti]
        return instruction == opcode.opmap["RAISE_VARARGS"]


def _private_state(value: Any, depth: int = 0) -> list[Any]:
    """Describe what `show` leaves out: the private attributes of an object, and of the objects in it."""
    if depth > MAX_PRIVATE_DEPTH or isinstance(value, ModuleType):
        return []
    attributes = _attributes(value)
    children = list(attributes.values())
    if type(value) in (list, tuple):
        children += value
    elif type(value) is dict:
        children += value.values()

    state: list[Any] = [(name, snapshot(item)) for name, item in attributes.items() if name.startswith("_")]
    child_states = [_private_state(child, depth + 1) for child in children]
    return state + [child_state for child_state in child_states if child_state]


def _attributes(value: Any) -> dict[str, Any]:
    state = None
    with contextlib.suppress(Exception):
        is_function_or_class = callable(value) and hasattr(value, "__name__")
        if not is_function_or_class:
            state = object.__getstate__(value)
    parts: Any = state if isinstance(state, tuple) else [state]  # it is a pair if there are slots
    return {name: item for part in parts for name, item in (part or {}).items()}
