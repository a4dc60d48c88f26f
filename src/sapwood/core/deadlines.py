"""A deadline for an environment's call that does not count time spent in Sapwood's own queues."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar

_count_excuses: ContextVar[Callable[[int], object]] = ContextVar("excuses", default=lambda _: None)


@contextlib.asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but off while anything in it is `deadline_paused`, and then it starts anew."""
    loop, excuses = asyncio.get_running_loop(), 0

    def count(change: int) -> None:
        nonlocal excuses
        excuses += change
        with contextlib.suppress(RuntimeError):  # it is over
            timeout.reschedule(None if excuses else loop.time() + seconds)

    async with asyncio.timeout(seconds) as timeout:
        token = _count_excuses.set(
            lambda change: loop.is_closed() or loop.call_soon_threadsafe(count, change)
        )
        try:
            yield
        finally:
            _count_excuses.reset(token)


@contextlib.contextmanager
def deadline_paused() -> Iterator[None]:
    """For waiting in a queue, and for work that has a time limit of its own. Any thread may use it."""
    (count := _count_excuses.get())(+1)
    try:
        yield
    finally:
        count(-1)


def restart_deadline() -> None:
    count_pause(+1)
    count_pause(-1)


def count_pause(change: int) -> None:
    """Begin (+1) or end (-1) an excuse on behalf of another process."""
    _count_excuses.get()(change)


def forward_pauses_to(count: Callable[[int], object]) -> None:
    """For the present context, whose deadline is kept in another process."""
    _count_excuses.set(count)
