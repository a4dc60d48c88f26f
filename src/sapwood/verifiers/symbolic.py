"""`math-verify`, in a process of its own.

An answer such as 9^9^9^9 never finishes, and the library's own time-out is a signal, which works on the
main thread alone. A process can simply be killed.
"""

import contextlib
import functools
import json
import logging
import signal
import subprocess
import sys
import threading
import time

from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import RunError
from sapwood.core.extras import require

SECONDS = 5
MAX_ANSWERS = 4

_lock = threading.Lock()
_workers: list["subprocess.Popen[str]"] = []


@functools.lru_cache(maxsize=4096)
def equal(answer: str, expected: str) -> bool | None:
    """None if `answer` cannot be read. One that takes too long to compare is the model's fault: False."""
    require("math_verify", "math")
    with deadline_paused(), _lock:
        worker = _workers.pop() if _workers else _start()
        assert worker.stdin and worker.stdout
        with contextlib.suppress(OSError):
            print(json.dumps([answer, expected]), file=worker.stdin, flush=True)
        started = time.monotonic()
        timer = threading.Timer(SECONDS, worker.kill)
        timer.start()
        line = worker.stdout.readline()
        timer.cancel()
        if not line:
            with contextlib.suppress(OSError), worker:
                worker.kill()
            if time.monotonic() - started < SECONDS:
                raise RunError("math-verify crashed", "verifier")
            return False
        _workers.append(worker)
    if (verdict := json.loads(line)) == "unreadable":
        raise RunError(f"math-verify cannot read the expected answer {expected!r:.80}", "tasks")
    return verdict


def _start() -> "subprocess.Popen[str]":
    worker = subprocess.Popen(
        [sys.executable, "-c", f"import {__name__} as worker; worker.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert worker.stdout
    if not worker.stdout.readline():
        raise RunError("math-verify did not start", "verifier")
    return worker


def serve() -> None:
    from sapwood.verifiers.equivalence import equivalent, read  # loads SymPy

    logging.disable(logging.WARNING)
    equivalent(r"\frac{x}{2}", "x/2")  # the first call is slow
    print("ready", flush=True)
    for line in sys.stdin:
        if hasattr(signal, "alarm"):
            signal.alarm(2 * SECONDS)  # ends this process, should its parent have been killed
        answer, expected = json.loads(line)
        print(json.dumps(equivalent(answer, expected) if read(expected) else "unreadable"), flush=True)
        if hasattr(signal, "alarm"):
            signal.alarm(0)
