"""Running code that may never return, or take its process with it."""

import json
import os
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

MAX_BYTES = 300 << 20
WAITING_SECONDS = 2.0


def in_child(
    items: Sequence[T],
    work: Callable[[T], Any],
    seconds: float,
    *,
    prepare: Callable[[], object] = lambda: None,
    until: Callable[[Any], bool] = lambda _: False,
) -> list[Any]:
    """The results, up to the one that ends it. That is None if the child died of an item."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
            with os.fdopen(writing, "w") as pipe:
                prepare()
                for item in items:
                    # Both signals kill, as a loop in C would never reach a handler.
                    signal.setitimer(signal.ITIMER_PROF, seconds)
                    signal.setitimer(signal.ITIMER_REAL, WAITING_SECONDS + 4 * seconds)
                    print(json.dumps(result := work(item)), file=pipe, flush=True)
                    if until(result):
                        break
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        results = [json.loads(line) for line in pipe if line.endswith("\n")]
    os.waitpid(child, 0)
    is_whole = len(results) == len(items) or (results and until(results[-1]))
    return results if is_whole else [*results, None]


def each(
    items: Sequence[T],
    work: Callable[[T], Any],
    seconds: float,
    *,
    deaths: int,
    prepare: Callable[[], object] = lambda: None,
) -> Iterator[Any]:
    """A result for each item. It is None where a child died, and for all after so many have."""
    done = 0
    for _ in range(deaths):
        if done < len(items):
            yield from (results := in_child(items[done:], work, seconds, prepare=prepare))
            done += len(results)
    yield from [None] * (len(items) - done)
