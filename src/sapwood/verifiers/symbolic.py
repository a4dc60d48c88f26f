"""`math-verify`, in a process of its own.

An answer such as 9^9^9^9 never finishes, and the library's own time-out is a signal, which works on the
main thread alone. A process can simply be killed.
"""

import functools
import json
import logging
import signal
import sys
import threading

from sapwood.core.child_process import ChildProcess, NoReply
from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import RunError
from sapwood.core.extras import require

SECONDS = 5
MAX_ANSWERS = 4
_UNREADABLE = "unreadable"  # the worker's reply if the fault lies in the expected answer

_lock = threading.Lock()
_idle_workers: list[ChildProcess] = []  # at most one, which is kept only while it replies


@functools.lru_cache(maxsize=4096)
def equal(answer: str, expected: str) -> bool | None:
    """Whether two formulas mean the same, or None if `answer` cannot be read.

    An answer that takes too long to compare is the model's fault, and counts as wrong.
    """
    require("math_verify", "math")
    # The worker takes one pair at a time, and the wait behind other episodes is no fault of this one.
    with deadline_paused(), _lock:
        worker = _idle_workers.pop() if _idle_workers else _start()
        worker.send([answer, expected])
        try:
            verdict = worker.receive(SECONDS)
        except NoReply as error:
            if error.timed_out:
                return False
            raise _failure("crashed", error) from None
        _idle_workers.append(worker)
    if verdict == _UNREADABLE:
        raise RunError(f"math-verify cannot read the expected answer {expected!r:.80}", "tasks")
    return verdict


def _start() -> ChildProcess:
    worker = ChildProcess([sys.executable, "-c", f"import {__name__} as worker; worker.serve()"])
    try:
        worker.receive(timeout=None)
    except NoReply as error:
        raise _failure("did not start", error) from None
    return worker


def _failure(what: str, error: NoReply) -> RunError:
    cause = f": {error.last_error_line}" if error.last_error_line else ""
    return RunError(f"math-verify {what}{cause}", "verifier")


def serve() -> None:
    """The worker's program, which answers each pair of formulas with a verdict."""
    from sapwood.verifiers.equivalence import equivalent, read  # loads SymPy

    logging.disable(logging.WARNING)
    equivalent(r"\frac{x}{2}", "x/2")  # the first call is slow
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        if hasattr(signal, "alarm"):
            signal.alarm(2 * SECONDS)  # ends this process, should its parent have been killed
        answer, expected = json.loads(line)
        verdict = equivalent(answer, expected) if read(expected) else _UNREADABLE
        print(json.dumps(verdict), flush=True)
        if hasattr(signal, "alarm"):
            signal.alarm(0)
