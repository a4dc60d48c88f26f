"""Within a worker: one call of a user's code, from its start to its result."""

import asyncio
import contextlib
import ctypes
import inspect
import pickle
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from sapwood.core.deadlines import forward_pauses_to
from sapwood.envs.hosts import EnvError, truncate_result
from sapwood.envs.workers.channel import ParentChannel, call_number
from sapwood.envs.workers.messages import CallEnded, CallRequest, CallStarted, DeadlinePaused
from sapwood.envs.workers.thread_errors import ThreadErrors, watch_thread_errors


class _CallCancelled(SystemExit):
    """Raised within a call that has passed its deadline. `except Exception` does not catch it."""


class RunningCall:
    """Runs a call, reports its start and its end, and can stop it from another thread."""

    def __init__(
        self,
        request: CallRequest,
        function: Callable[[], Any],
        channel: ParentChannel,
        loop: asyncio.AbstractEventLoop,
        on_end: Callable[[], object],
    ) -> None:
        self.request = request
        self._function = function
        self._channel = channel
        self._loop = loop
        self._on_end = on_end
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._thread: int | None = None  # while its plain part runs
        self._task: Future[None] | None = None  # its async part
        self._started_at = 0.0
        self._cpu_at_start = 0.0
        self._thread_errors = ThreadErrors()

    def run(self) -> None:
        """The plain part runs on this thread, and any async part on the loop."""
        with contextlib.suppress(_CallCancelled):
            self._run()

    def cancel(self) -> bool:
        """Stop the call, and say whether its plain part was running. That stops at its next instruction."""
        with self._lock:
            self._is_cancelled = True
            if self._thread is not None:
                # A thread cannot be killed. This raises an exception in it, once it runs Python code again.
                thread = ctypes.c_ulong(self._thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_CallCancelled))
            elif self._task is not None:
                self._task.cancel()
            return self._thread is not None

    def _run(self) -> None:
        number = self.request.number
        call_number.set(number)
        forward_pauses_to(lambda change: self._channel.send(DeadlinePaused(number, change)))
        self._started_at = time.monotonic()
        self._cpu_at_start = time.process_time()
        with self._lock:
            if self._is_cancelled:
                return
            self._thread = threading.get_ident()
        self._report_start()
        try:
            with self._watched():
                result = self._function()
        except BaseException as error:
            result = EnvError.of(error)
        # Both change under the lock, so `cancel` cannot miss a call between its plain and its async part.
        with self._lock:
            self._thread = None
            if inspect.isawaitable(result):
                self._task = asyncio.run_coroutine_threadsafe(self._finish(result), self._loop)
                return
        self._end(result)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        self._report_start()
        try:
            with self._watched():
                result = await awaitable
        except BaseException as error:
            result = EnvError.of(error)
        self._end(result)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        """Watch for thread errors. An async part may meet them too, in what a plain method has made."""
        return (
            contextlib.nullcontext()
            if self.request.on_main_thread
            else watch_thread_errors(self._thread_errors)
        )

    def _report_start(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._channel.send(CallStarted(self.request.number, threading.get_native_id(), is_main))

    def _end(self, result: Any) -> None:
        seconds = time.monotonic() - self._started_at
        cpu_seconds = time.process_time() - self._cpu_at_start
        self._on_end()
        ended = CallEnded(
            number=self.request.number,
            result=_pickled(self.request.method, result),
            needs_main_thread=self._thread_errors.needs_main_thread,
            has_bound_objects=self._thread_errors.has_bound_objects,
            seconds=seconds,
            cpu_seconds=cpu_seconds,
        )
        self._channel.send(ended)


def _pickled(method: str, result: Any) -> bytes:
    try:
        # A huge observation is cut here, before it is copied through the pipe.
        return pickle.dumps(truncate_result(method, result))
    except Exception as error:
        if method == "snapshot":  # without one, a fork replays the moves
            return pickle.dumps(None)
        summary = f"an error: its result cannot leave its process ({error}); make it of plain values"
        return pickle.dumps(EnvError(summary, is_outage=False))
