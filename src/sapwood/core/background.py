"""An event loop on a thread of its own.

Episodes live on it, so the calling thread is free to run the model and to receive Ctrl-C, and training
works where a loop is running already, as in a notebook.
"""

import asyncio
import logging
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

CLEAN_UP_SECONDS = 5.0
STALL_SECONDS = 20.0
_SHOWN_FRAMES = 6


class BackgroundLoop:
    """An event loop on a daemon thread, with a second thread that warns when something blocks it."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sapwood-episodes", daemon=True)
        self._thread.start()
        self._closing = threading.Event()
        threading.Thread(target=self._warn_of_stalls, name="sapwood-watch", daemon=True).start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self, last: Callable[[], Awaitable[None]] | None = None) -> None:
        """Cancel what is still running, give it a moment to clean up, and then run `last`."""
        self._closing.set()
        try:
            self.submit(_shut_down(last)).result(CLEAN_UP_SECONDS)
        except TimeoutError:
            return  # an environment is blocking the loop; its thread ends with the program
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _warn_of_stalls(self) -> None:
        # The deadlines live on the loop too, so code that blocks it would hang the run in silence.
        while not self._closing.wait(STALL_SECONDS):
            answered = threading.Event()
            self._loop.call_soon_threadsafe(answered.set)
            if answered.wait(STALL_SECONDS):
                continue
            frame = sys._current_frames().get(self._thread.ident or 0)
            if frame:
                log.warning(
                    "An async function is blocking every episode. Make it a plain one. It is here:\n%s",
                    "".join(traceback.format_stack(frame, _SHOWN_FRAMES)),
                )


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, and return their results in order.

    Unlike with `asyncio.gather`, the first to raise cancels the others.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None  # callers catch plain exceptions, and not groups
    return [task.result() for task in tasks]


async def _shut_down(last: Callable[[], Awaitable[None]] | None) -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        if not task.cancelling():  # a second cancellation would cut its cleaning up short
            task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    if last:
        await last()
