"""A hidden test. The solution runs in a child, which is told the calls. Their results are compared here.

It runs in every episode, so it does without `subprocess` and `json`, which are slow to import.
"""

import ctypes
import os
import sys

PR_SET_DUMPABLE = 4
SIGKILL = 9


def check(observer: str, job: dict[str, object], outcomes: list[str]) -> None:
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    (its_input, sending), (receiving, its_output) = os.pipe(), os.pipe()
    streams = [
        (os.POSIX_SPAWN_DUP2, end, to) for end, to in [(its_input, 0), (its_output, 1), (its_output, 2)]
    ]
    argv = [sys.executable, "-I", "-S", "-B", "-c", observer]
    child = os.posix_spawn(sys.executable, argv, os.environ, file_actions=streams)
    os.close(its_input)
    os.close(its_output)
    try:
        with os.fdopen(sending, "w") as pipe:
            pipe.write(ascii(job))
        with os.fdopen(receiving, "rb") as results:
            for number, outcome in enumerate(outcomes, 1):
                if results.readline() != f"{outcome!a}\n".encode():
                    sys.exit(f"Call {number} gave another result")
    finally:
        os.kill(child, SIGKILL)
        os.waitpid(child, 0)
