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
from sapwood.envs.hosts import EnvError, handed_back
from sapwood.envs.workers.messages import Ended, Excused, Request, Started
from sapwood.envs.workers.relay import Relay, call_number
from sapwood.envs.workers.threads import Signs, watched


class _Stopped(SystemExit):
    """Raised within a call that has passed its deadline."""


class Call:
    def __init__(
        self,
        request: Request,
        function: Callable[[], Any],
        relay: Relay,
        loop: asyncio.AbstractEventLoop,
        on_end: Callable[[], object],
    ) -> None:
        self.request = request
        self._function = function
        self._relay = relay
        self._loop = loop
        self._on_end = on_end
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._thread: int | None = None  # while its plain part runs
        self._task: Future[None] | None = None  # its async part
        self._began = (0.0, 0.0)
        self._signs = Signs()

    def run(self) -> None:
        """The plain part runs on this thread, and any async part on the loop."""
        with contextlib.suppress(_Stopped):
            self._run()

    def cancel(self) -> bool:
        """Whether its plain part was running. That stops at its next Python instruction."""
        with self._lock:
            self._is_cancelled = True
            if self._thread is not None:
                thread = ctypes.c_ulong(self._thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stopped))
            elif self._task is not None:
                self._task.cancel()
            return self._thread is not None

    def _run(self) -> None:
        number = self.request.number
        call_number.set(number)
        forward_pauses_to(lambda change: self._relay.send(Excused(number, change)))
        self._began = (time.monotonic(), time.process_time())
        with self._lock:
            if self._is_cancelled:
                return
            self._thread = threading.get_ident()
        self._say_started()
        try:
            with self._watched():
                result = self._function()
        except BaseException as error:
            result = EnvError.of(error)
        with self._lock:
            self._thread = None
            if inspect.isawaitable(result):
                self._task = asyncio.run_coroutine_threadsafe(self._finish(result), self._loop)
                return
        self._end(result)

    async def _finish(self, awaitable: Awaitable[Any]) -> None:
        self._say_started()
        try:
            with self._watched():
                result = await awaitable
        except BaseException as error:
            result = EnvError.of(error)
        self._end(result)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        """The async part too: it may use what a plain method made on the instance's thread."""
        return contextlib.nullcontext() if self.request.on_main_thread else watched(self._signs)

    def _say_started(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._relay.send(Started(self.request.number, threading.get_native_id(), is_main))

    def _end(self, result: Any) -> None:
        seconds = time.monotonic() - self._began[0]
        cpu_seconds = time.process_time() - self._began[1]
        self._on_end()
        data = _pickled(self.request.method, result)
        signs = (self._signs.needs_main_thread, self._signs.has_bound_objects)
        self._relay.send(Ended(self.request.number, data, *signs, seconds, cpu_seconds))


def _pickled(method: str, result: Any) -> bytes:
    try:
        return pickle.dumps(handed_back(method, result))
    except Exception as error:
        if method == "snapshot":  # without one, a fork replays the moves
            return pickle.dumps(None)
        summary = f"an error: its result cannot leave its process ({error}); make it of plain values"
        return pickle.dumps(EnvError(summary, is_outage=False))
