"""A hidden test. The solution runs in a child, which is told the calls. Their results are compared here.

It runs in every episode, so it does without `subprocess` and `json`, which are slow to import, and
imports the rest when it is needed.
"""

import os
import sys

PR_SET_DUMPABLE = 4
SIGKILL = 9
RELATIVE_TOLERANCE = 1.5e-8  # over one in the last digit of an outcome, which may be rounded either way
ABSOLUTE_TOLERANCE = 1e-8  # what rounding leaves of a zero
_STRING_OR_NUMBER = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?<![\w.])-?\d+(?:\.\d+)?(?:e[-+]\d+)?)"""


def agree(outcome: str, expected: str) -> bool:
    """Compare two outcomes, and forgive only the rounding errors of floats."""
    if outcome == expected:
        return True
    import math
    import re

    def is_close(first: str, second: str) -> bool:
        has_string = first[0] in "'\"" or second[0] in "'\""
        are_integers = first.lstrip("-").isdigit() and second.lstrip("-").isdigit()
        if has_string or are_integers:
            return False
        return math.isclose(
            float(first), float(second), rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE
        )

    # The literals are at the odd indexes, and the text between them at the even ones.
    outcome_parts = re.split(_STRING_OR_NUMBER, outcome)
    expected_parts = re.split(_STRING_OR_NUMBER, expected)
    if outcome_parts[::2] != expected_parts[::2]:
        return False
    literals = zip(outcome_parts[1::2], expected_parts[1::2], strict=True)
    return all(first == second or is_close(first, second) for first, second in literals)


def check(observer: str, job: dict[str, object], outcomes: list[str]) -> None:
    """Run the program `observer` on the job's calls, and exit with an error at the first wrong outcome."""
    if sys.platform == "linux":  # so that the child can read neither our memory nor our files
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)

    child_input, to_child = os.pipe()
    from_child, child_output = os.pipe()
    streams = [
        (os.POSIX_SPAWN_DUP2, child_input, 0),
        (os.POSIX_SPAWN_DUP2, child_output, 1),
        (os.POSIX_SPAWN_DUP2, child_output, 2),
    ]
    argv = [sys.executable, "-I", "-S", "-B", "-c", observer]
    child = os.posix_spawn(sys.executable, argv, os.environ, file_actions=streams)
    os.close(child_input)
    os.close(child_output)

    try:
        with os.fdopen(to_child, "w") as pipe:
            pipe.write(ascii(job))
        with os.fdopen(from_child, "rb") as results:
            for number, expected in enumerate(outcomes, 1):
                line = results.readline()
                if line == f"{expected!a}\n".encode():
                    continue
                # The line is a string literal that the solution controls, so it is never evaluated.
                outcome = line[1:-2].decode("unicode_escape")
                if not agree(outcome, expected):
                    sys.exit(f"Call {number} gave another result")
    finally:
        os.kill(child, SIGKILL)
        os.waitpid(child, 0)
