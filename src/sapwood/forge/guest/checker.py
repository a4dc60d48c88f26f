"""A hidden test. The solution runs in a child, which is told the calls. Their results are compared here.

It runs in every episode, so it does without `subprocess` and `json`, which are slow to import, and
imports the rest when it is needed.
"""

import os
import sys

PR_SET_DUMPABLE = 4
SIGKILL = 9
RELATIVE = 1.5e-8  # over one in the last digit of an outcome, which may be rounded either way
ABSOLUTE = 1e-8  # what is left of a zero
_TEXT_OR_NUMBER = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"""


def agree(outcome: str, expected: str) -> bool:
    """The same, but for the rounding errors of floats. Whole numbers, and digits in a text, are exact."""
    if outcome == expected:
        return True
    import math
    import re

    def is_close(*pair: str) -> bool:
        if any(one[0] in "'\"" for one in pair) or all(one.lstrip("-").isdigit() for one in pair):
            return False
        return math.isclose(float(pair[0]), float(pair[1]), rel_tol=RELATIVE, abs_tol=ABSOLUTE)

    ours, theirs = (re.split(_TEXT_OR_NUMBER, one) for one in (outcome, expected))
    pairs = zip(ours[1::2], theirs[1::2], strict=False)
    return ours[::2] == theirs[::2] and all(a == b or is_close(a, b) for a, b in pairs)


def check(observer: str, job: dict[str, object], outcomes: list[str]) -> None:
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        import ctypes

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
                line = results.readline()
                if line != f"{outcome!a}\n".encode() and not agree(
                    line[1:-2].decode("unicode_escape"), outcome
                ):
                    sys.exit(f"Call {number} gave another result")
    finally:
        os.kill(child, SIGKILL)
        os.waitpid(child, 0)
