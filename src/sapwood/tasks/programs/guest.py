"""The sandbox's program, which prints a JSON list with the result of each call of `f`, or null."""

import json
import os
import signal
import sys

SECONDS = 1.0
MAX_BYTES = 400


def result(program: str, arguments: str) -> str | None:
    """Run one call in a process of its own, and return the `repr` of its result, or None if it fails."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            # The limit is on CPU time, so that a busy machine fails nothing.
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
            scope: dict[str, object] = {}
            exec(program, scope)
            value = eval(f"f({arguments})", scope)
            os.write(writing, repr(value).encode()[: MAX_BYTES + 1])
        finally:
            os._exit(0)
    os.close(writing)
    written = os.read(reading, MAX_BYTES + 1)
    os.close(reading)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return written.decode(errors="replace") if 0 < len(written) <= MAX_BYTES else None


if __name__ == "__main__":
    print(json.dumps([result(*job) for job in json.load(sys.stdin)]))
