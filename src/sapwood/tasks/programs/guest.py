"""Runs in the sandbox: each call of `f` in a process of its own. Prints a JSON list of results, or nulls."""

import json
import os
import signal
import sys

SECONDS = 1.0
MAX_BYTES = 400


def result(program: str, arguments: str) -> str | None:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)  # of work, so a busy machine fails nothing
            exec(program, scope := dict[str, object]())
            os.write(writing, repr(eval(f"f({arguments})", scope)).encode()[: MAX_BYTES + 1])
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
