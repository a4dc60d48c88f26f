"""The program that runs in the sandbox: the tests in this process, and the model's code in a child.

Only plain values cross between the two. So the code cannot read the tests, print a verdict, exit on the
grader's behalf, or return an object that equals everything. It uses the standard library alone.
"""

import builtins
import contextlib
import ctypes
import io
import json
import os
import pickle
import site
import subprocess
import sys
import types
from typing import Any

PR_SET_DUMPABLE = 4
MAX_MESSAGE = 300
PLAIN_TYPES = {
    "builtins": {"bytearray", "complex", "dict", "frozenset", "int", "list", "range", "set"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
}
# The child's program. It answers each call with (None, the result), or an error's (name, message).
CHILD = """
import os, pickle, re, sys, types
calls, results = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
for stream in (0, 1):
    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
code, function = pickle.load(calls)
names = None
while calls.peek(1):
    call = pickle.load(calls)
    try:
        if names is None:
            sys.modules["solution"] = module = types.ModuleType("solution")
            exec(compile(code, "solution.py", "exec"), vars(module))
            names = vars(module)
        arguments, options = pickle.loads(call)  # only now, as they may be of a class that the code defines
        value = eval(function, names)(*arguments, **options)
        result = pickle.dumps((None, repr(value) if isinstance(value, re.Match) else value))
    except Exception as error:
        result = pickle.dumps((type(error).__name__, str(error)))
    results.write(result)
    results.flush()
"""


class SolutionCrashed(BaseException):
    """The child gave no result. It is no `Exception`, so that a test which expects one still fails."""


class PlainUnpickler(pickle.Unpickler):
    """Loads only the `PLAIN_TYPES`, so that a result cannot run code in the grader."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in PLAIN_TYPES.get(module, ()):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


class SolutionProxy:
    """Stands for the model's function in the tests, and forwards each call to the child process."""

    def __init__(self, code: str, function: str) -> None:
        pipe = subprocess.PIPE
        argv = [sys.executable, "-I", "-S", "-c", CHILD]
        self.child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self.last_result = ""
        self.called = False
        self.send((code, function))

    def send(self, value: object) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):
            self.child.stdin.write(pickle.dumps(value))
            self.child.stdin.flush()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        assert self.child.stdout
        self.called = True
        self.send(pickle.dumps((arguments, options)))
        try:
            error, value = PlainUnpickler(self.child.stdout).load()
        except Exception:
            self.child.kill()
            raise SolutionCrashed(
                "the code exited, or returned something that is not a plain value"
            ) from None
        if error is not None:
            # A test may expect a built-in error, so it is raised again here.
            kind: Any = getattr(builtins, str(error), None)
            if isinstance(kind, type) and issubclass(kind, Exception):
                raise kind(value)
            raise Exception(value)
        self.last_result = f"got {value!r}"
        return value


def main() -> None:
    """Read a job from standard input, and print one line of JSON for each of its tests."""
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    # Only the tests get these. They come after the standard library, and the code cannot write to them.
    if os.environ.get("PYTHONPATH"):
        sys.path.append(os.environ["PYTHONPATH"])
    sys.path += site.getsitepackages()
    job = json.load(sys.stdin)
    solution = SolutionProxy(job["code"], job["function"])
    for test in job["tests"]:
        # Named as the child's module is, so that an argument of one of the setup's classes arrives there.
        sys.modules["solution"] = module = types.ModuleType("solution")
        names = vars(module)
        failure = None
        solution.called = False
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                exec(job["setup"], names)
                names[job["function"]] = solution
                exec(test, names)
        except AssertionError:
            failure = solution.last_result or "an assertion failed"
        except SolutionCrashed as error:
            failure = str(error)
        except BaseException as error:
            failure = f"{type(error).__name__}: {error}"
        report = {"failure": failure and failure[:MAX_MESSAGE], "called": solution.called}
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    main()
