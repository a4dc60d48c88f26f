"""A hidden test. The solution runs in a child, which is told the calls. Their results are compared here."""

import ctypes
import json
import subprocess
import sys
from typing import Any

PR_SET_DUMPABLE = 4


def check(observer: str, tests: dict[str, Any]) -> None:
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    expected, pipe = tests.pop("outcomes"), subprocess.PIPE
    argv = [sys.executable, "-I", "-S", "-B", "-c", observer]
    child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    assert child.stdin and child.stdout
    try:
        child.stdin.write(json.dumps(tests).encode())
        child.stdin.close()
        for number, outcome in enumerate(expected, 1):
            if child.stdout.readline() != (line := f"{json.dumps(outcome)}\n".encode()):
                sys.exit(f"Call {number} should give {line.decode()}")
    finally:
        child.kill()
