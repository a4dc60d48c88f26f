"""Runs in the sandbox, on the standard library alone: the tests here, and the model's code in a child.

Only plain values cross between the two. So the code cannot read the tests, print a verdict, exit on the
grader's behalf, or return an object that equals everything.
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


class Broken(BaseException):
    """Not an `Exception`, so that a test which expects one is not passed by a crash."""


class PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in PLAIN_TYPES.get(module, ()):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


class Candidate:
    def __init__(self, code: str, function: str) -> None:
        pipe = subprocess.PIPE
        argv = [sys.executable, "-I", "-S", "-c", CHILD]
        self.child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        self.last, self.called = "", False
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
            error, value = PlainValues(self.child.stdout).load()
        except Exception:
            self.child.kill()
            raise Broken("the code exited, or returned something that is not a plain value") from None
        if error is not None:
            kind: Any = getattr(builtins, str(error), None)
            raise (kind if isinstance(kind, type) and issubclass(kind, Exception) else Exception)(value)
        self.last = f"got {value!r}"
        return value


def main() -> None:
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    # For the tests alone. After the standard library, and never a folder that the code can write to.
    sys.path += [*filter(None, [os.environ.get("PYTHONPATH")]), *site.getsitepackages()]
    job = json.load(sys.stdin)
    candidate = Candidate(job["code"], job["function"])
    for test in job["tests"]:
        # Named as the child's module is, so that an argument of one of the setup's classes arrives there.
        sys.modules["solution"] = module = types.ModuleType("solution")
        names = vars(module)
        failure, candidate.called = None, False
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                exec(job["setup"], names)
                names[job["function"]] = candidate
                exec(test, names)
        except AssertionError:
            failure = candidate.last or "an assertion failed"
        except BaseException as error:
            failure = str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"
        print(
            json.dumps({"failure": failure and failure[:MAX_MESSAGE], "called": candidate.called}), flush=True
        )


if __name__ == "__main__":
    main()
