"""Running code that may never return, or may take its process with it, in forked children."""

import json
import os
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

MAX_BYTES = 300 << 20
# An item that waits uses no processor time, so the clock limits it too, with room for a busy machine.
CLOCK_MARGIN_SECONDS = 2.0
CLOCK_FACTOR = 4


def map_in_child(
    items: Sequence[T],
    work: Callable[[T], Any],
    seconds: float,
    *,
    prepare: Callable[[], object] = lambda: None,
    until: Callable[[Any], bool] = lambda _: False,
) -> list[Any]:
    """Apply `work` to the items in one child, with so many `seconds` of processor time for each.

    The results stop at the first for which `until` holds. If the child dies, the last result is None.
    """
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
            with os.fdopen(write_end, "w") as pipe:
                prepare()
                for item in items:
                    # Both signals kill, as a loop in C would never reach a handler.
                    signal.setitimer(signal.ITIMER_PROF, seconds)
                    signal.setitimer(signal.ITIMER_REAL, CLOCK_MARGIN_SECONDS + CLOCK_FACTOR * seconds)
                    result = work(item)
                    print(json.dumps(result), file=pipe, flush=True)
                    if until(result):
                        break
        finally:
            os._exit(0)  # whatever was raised, the child must not return into its parent's code

    os.close(write_end)  # or the read below would never see the end of the pipe
    with os.fdopen(read_end) as pipe:
        results = [json.loads(line) for line in pipe if line.endswith("\n")]  # a death may cut the last
    os.waitpid(child, 0)
    has_finished = len(results) == len(items) or (results and until(results[-1]))
    return results if has_finished else [*results, None]


def map_with_restarts(
    items: Sequence[T],
    work: Callable[[T], Any],
    seconds: float,
    *,
    max_children: int,
    prepare: Callable[[], object] = lambda: None,
) -> Iterator[Any]:
    """Yield a result for each item, and go on in a new child after one dies.

    The result is None for an item that killed its child, and for all that are left after `max_children`.
    """
    done = 0
    for _ in range(max_children):
        if done == len(items):
            break
        results = map_in_child(items[done:], work, seconds, prepare=prepare)
        yield from results
        done += len(results)
    yield from [None] * (len(items) - done)
