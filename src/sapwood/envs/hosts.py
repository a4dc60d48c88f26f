"""Where one episode's environment runs: on a thread of its own, or in a process that can be killed."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from sapwood.envs.catalog import EnvSource
from sapwood.envs.outages import is_outage
from sapwood.envs.user_code import described

MAX_LOSSES = 5  # of workers under one episode or request: by then it is likely what kills them


class WorkerLost(Exception):
    """A worker of the cluster died, with whatever it held."""


class EnvRaised(Exception):
    """An exception in an environment's own code, as text so that it can cross a process boundary."""

    def __init__(self, summary: str, trace: str = "", is_outage: bool = True) -> None:
        super().__init__(summary, trace, is_outage)
        self.summary = summary
        self.trace = trace
        self.is_outage = is_outage  # if not, the same call would raise it again

    @classmethod
    def of(cls, error: BaseException) -> "EnvRaised":
        return cls(described(error), "".join(traceback.format_exception(error)), is_outage(error))


class Host(Protocol):
    async def open(self) -> None:
        """Make a new environment."""

    async def call(self, method: str, *arguments: Any) -> Any: ...

    async def release(self) -> None:
        """Give up the thread or process, whatever state it is in."""


class ThreadHost:
    """Plain methods all run on one thread, as a SQLite connection needs; `async` ones on the event loop."""

    def __init__(self, source: Callable[[], Any]) -> None:
        self._source = source
        self._env: Any = None
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._busy = False
        # A daemon, unlike an executor's threads, cannot keep the program from exiting when it hangs.
        threading.Thread(target=self._serve, name="sapwood-env", daemon=True).start()

    async def open(self) -> None:
        self._env = await self._run(self._source)

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._run(lambda: getattr(self._env, method)(*arguments))

    async def release(self) -> None:
        self._calls.put(None)

    async def _run(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        function = functools.partial(contextvars.copy_context().run, function)  # with the call's deadline
        if self._busy:  # with a call that timed out; cleaning up must not queue behind it
            threading.Thread(target=_settle, args=(function, future), daemon=True).start()
        else:
            self._calls.put((function, future))
        result = await asyncio.wrap_future(future)
        try:
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            raise EnvRaised.of(error) from None

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            _settle(self._marking_busy(function), future)

    def _marking_busy(self, function: Callable[[], Any]) -> Callable[[], Any]:
        def marked() -> Any:
            self._busy = True
            try:
                return function()
            finally:
                self._busy = False

        return marked


def _settle(function: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(EnvRaised.of(error))


class ProcessHost:
    """Speaks to `sapwood.envs.worker`. A worker that answered its last call goes back to `idle`."""

    def __init__(self, source: EnvSource, idle: list[asyncio.subprocess.Process]) -> None:
        self._source = source
        self._idle = idle
        self._worker: asyncio.subprocess.Process | None = None

    async def open(self) -> None:
        if self._idle:
            self._worker = self._idle.pop()
        else:
            command = [sys.executable, "-m", "sapwood.envs.worker", str(os.getpid())]
            self._worker = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        await self.call("__init__", self._source.settings)

    async def call(self, method: str, *arguments: Any) -> Any:
        if (worker := self._worker) is None:
            return None  # it was killed, and has nothing left to close
        assert worker.stdin and worker.stdout
        try:
            worker.stdin.write(pickle.dumps((method, arguments)))
            size = int.from_bytes(await worker.stdout.readexactly(8))
            result = pickle.loads(await worker.stdout.readexactly(size))
        except BaseException as error:
            self._worker = None
            await kill(worker)
            if isinstance(error, Exception):
                raise EnvRaised(f"its process was lost (exit code {worker.returncode}): {error}") from None
            raise
        if isinstance(result, EnvRaised):
            raise result
        return result

    async def release(self) -> None:
        if self._worker is not None:
            self._idle.append(self._worker)


async def kill(worker: asyncio.subprocess.Process) -> None:
    """End a worker and whatever it started."""
    with contextlib.suppress(ProcessLookupError):
        if sys.platform == "win32":
            worker.kill()
        else:
            os.killpg(worker.pid, signal.SIGKILL)
    await worker.wait()
