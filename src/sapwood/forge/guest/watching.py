"""What the original does during a call: the lines it runs, whom it calls, and whether it looks outside."""

import opcode
import os
import sys
from types import FrameType, ModuleType
from typing import Any

from .observing import Subject

MAX_EVENTS = 20_000
MAX_OUTCOME = 600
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


class Watch:
    def __init__(self, subject: Subject, spans: list[list[int]]) -> None:
        self.subject, self.file, self.home = subject, subject.module.__file__, sys.path[0] + "/"
        self.own_lines = {line for start, end in spans for line in range(start, end + 1)}

    def __call__(self, call: list[str]) -> dict[str, Any]:
        self.lines: set[int] = set()
        self.callees: set[str] = set()
        self.events, self.fault = 0, ""
        sys.settrace(self.on_call)
        sys.setprofile(self.on_event)
        try:
            outcome = self.subject.observe(call)
        except BaseException:
            outcome, self.fault = "", self.fault or "outside"
        finally:
            sys.setprofile(None)
            sys.settrace(None)
        if not self.lines or (self.subject.error and not self.was_meant(self.subject.error)):
            self.fault = self.fault or "error"
        if not 0 < len(outcome) <= MAX_OUTCOME:
            self.fault = self.fault or "opaque"
        return {
            "outcome": "" if self.fault else outcome,
            "fault": self.fault,
            "lines": sorted(self.lines),
            "callees": sorted(self.callees),
        }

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
