"""Where one episode's environment runs, and the simplest such place: a thread of its own."""

import asyncio
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from sapwood.core.user_code import describe_error
from sapwood.envs.errors.outages import is_outage
from sapwood.envs.truncation import bounded, error_text, shorten_messages, trace_of
from sapwood.envs.workers.threads import Signs, watched

MAX_WORKER_LOSSES = 5  # of workers under one episode or request: by then it is likely what kills them
APPLY = "inspecting"  # in the place of a method: call the first argument with the instance, where that lives


class WorkerLost(Exception):
    """A worker died, with whatever it held."""


class EnvError(Exception):
    """An exception in an environment's own code, as text so that it can cross a process boundary."""

    def __init__(
        self, summary: str, trace: str = "", is_outage: bool = True, kinds: tuple[str, ...] = ()
    ) -> None:
        super().__init__(summary, trace, is_outage, kinds)
        self.summary = summary
        self.trace = trace
        self.is_outage = is_outage  # if not, the same call would raise it again
        self.kinds = kinds  # the names of its class and that one's bases, most specific first

    @classmethod
    def of(cls, error: BaseException) -> "EnvError":
        shorten_messages(error)
        kinds = tuple(kind.__name__ for kind in type(error).__mro__)
        return cls(error_text(describe_error(error)), trace_of(error), is_outage(error), kinds)


class Host(Protocol):
    async def open(self) -> None:
        """Make a new environment."""

    async def call(self, method: str, *arguments: Any) -> Any: ...

    async def release(self) -> None:
        """Give up the thread or process, whatever state it is in."""


def invoke(env: Any, method: str, arguments: Sequence[Any]) -> Any:
    if method == APPLY:
        function, *rest = arguments
        return function(env, *rest)
    return getattr(env, method)(*arguments)


def handed_back(method: str, result: Any) -> Any:
    return bounded(result) if method == "step" else result


class CallThread:
    """Runs jobs in order on one thread, as a SQLite connection needs."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_stuck = False
        # A daemon, unlike an executor's threads, cannot keep the program from exiting when it hangs.
        threading.Thread(target=self._serve, name="sapwood-env", daemon=True).start()

    def submit(self, job: Callable[[], None]) -> None:
        if self._is_stuck:  # cleaning up must not queue behind a call that timed out
            threading.Thread(target=job, daemon=True).start()
        else:
            self._jobs.put(job)

    def give_up(self) -> None:
        """The present job may never end."""
        self._is_stuck = True

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
            self._is_stuck = False


class ThreadHost:
    """Plain methods run on its thread, and `async` ones on the event loop."""

    def __init__(self, source: Callable[[], Any]) -> None:
        self._source = source
        self._env: Any = None
        self._thread = CallThread()

    async def open(self) -> None:
        self._env = await self._run(self._source)

    async def call(self, method: str, *arguments: Any) -> Any:
        return handed_back(method, await self._run(lambda: invoke(self._env, method, arguments)))

    async def release(self) -> None:
        self._thread.stop()

    async def _run(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        function = functools.partial(contextvars.copy_context().run, function)  # with the call's deadline
        self._thread.submit(functools.partial(_settle, function, future))
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if future.running():
                self._thread.give_up()
            raise
        try:
            return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            raise EnvError.of(error) from None


class WatchedThreadHost(ThreadHost):
    """For code that no worker can run. A call that needs the main thread fails, and is not scored wrongly."""

    async def _run(self, function: Callable[[], Any]) -> Any:
        signs = Signs()

        def plain() -> Any:
            with watched(signs):
                result = function()
            return awaited(result) if inspect.isawaitable(result) else result

        async def awaited(pending: Awaitable[Any]) -> Any:
            with watched(signs):
                return await pending

        result = await super()._run(plain)
        if signs.needs_main_thread:
            raise EnvError(
                "an error about threads, and caught it. It needs the main thread, which only a worker has. "
                "Mend what the warning about the training process names, "
                "or set rollout.isolation=thread if that error does no harm"
            )
        return result


def _settle(function: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(EnvError.of(error))
