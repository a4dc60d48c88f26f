"""A deadline for an environment's call that does not count time spent in Sapwood's own queues.

A call that waits for a free core or for a model is not stuck, and a busy machine must not make it time out.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar

# Takes +1 when a pause begins, and -1 when it ends. Outside any deadline it does nothing.
_pause_counter: ContextVar[Callable[[int], object]] = ContextVar("pause_counter", default=lambda _: None)


@contextlib.asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """Time out as `asyncio.timeout` does, but stop during `deadline_paused`, and start anew after it."""
    loop = asyncio.get_running_loop()
    pauses = 0

    def count(change: int) -> None:
        nonlocal pauses
        pauses += change
        with contextlib.suppress(RuntimeError):  # the timeout has fired or been left
            timeout.reschedule(None if pauses else loop.time() + seconds)

    def count_from_any_thread(change: int) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(count, change)

    async with asyncio.timeout(seconds) as timeout:
        token = _pause_counter.set(count_from_any_thread)
        try:
            yield
        finally:
            _pause_counter.reset(token)


@contextlib.contextmanager
def deadline_paused() -> Iterator[None]:
    """Pause the deadline, in any thread, to wait in a queue or for work with a time limit of its own."""
    count = _pause_counter.get()
    count(+1)
    try:
        yield
    finally:
        count(-1)


def restart_deadline() -> None:
    """Give the current call its whole time again."""
    count_pause(0)  # in one message, as a worker may stall between two


def count_pause(change: int) -> None:
    """Begin (+1) or end (-1) a pause on behalf of another process."""
    _pause_counter.get()(change)


def forward_pauses_to(count: Callable[[int], object]) -> None:
    """Report the pauses of the current context to `count`, as its deadline is kept in another process."""
    _pause_counter.set(count)
