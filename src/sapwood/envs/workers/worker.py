"""One worker, as the training process sees it: its calls, and which of them is to blame when it stalls."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import pickle
import signal
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import psutil

from sapwood.core.deadlines import count_pause, restart_deadline
from sapwood.envs.catalog import EnvSource
from sapwood.envs.hosts import EnvError
from sapwood.envs.workers import messages
from sapwood.envs.workers.messages import Ended, Started

log = logging.getLogger(__name__)

PING_SECONDS = 0.25
EXIT_SECONDS = 2.5
BUSY = 0.03  # the least share of a stall that its thread computes for, on a loaded machine
SLOW_LOAD_SECONDS = 30.0

# It finds modules where the training process does.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from sapwood.envs.workers.server import main
main()
"""


class Displaced(Exception):
    """The worker ended under a call that is not known to be the cause."""

    def __init__(self, is_suspect: bool) -> None:
        self.is_suspect = is_suspect


@dataclass(eq=False)
class _Call:
    method: str
    ended: asyncio.Future[Ended]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # with its deadline
    started: Started | None = None
    started_at: float = 0.0
    excuses: int = 0
    questions: list[asyncio.Task[None]] = field(default_factory=list)

    def excuse(self, change: int) -> None:
        self.excuses += change
        self.context.run(count_pause, change)


class Worker:
    """A call's deadline runs only while it has started and no other call holds the worker up."""

    def __init__(self, source: EnvSource, timeout: float, load: messages.Load) -> None:
        self._source = source
        self._timeout = timeout
        self._is_shared = load.is_shared
        self._process: asyncio.subprocess.Process
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_pinged = False
        self._heard_at = time.monotonic()
        self._stall: tuple[float, dict[int, float]] | None = None  # its start, and the threads' times then
        self._culprit: _Call | None = None
        self.has_ended = False
        self.has_failed = False  # it stalled or crashed
        self.is_retired = False  # it takes no new instance, and ends with its last
        self._is_killed = False
        self.irreversible = set[str]()  # the names of such tools
        self.load = 0  # instances
        self._loading = self._spawn(self._load(load))

    async def loaded(self) -> None:
        """Raises `EnvError` if it cannot load the user's code."""
        if error := await asyncio.shield(self._loading):
            raise error

    async def call(self, instance: int, on_main_thread: bool, method: str, arguments: bytes) -> Ended:
        if self.has_ended:
            raise Displaced(is_suspect=False)
        number = next(self._numbers)
        call = self._calls[number] = _Call(method, asyncio.get_running_loop().create_future())
        self._send(messages.Request(number, instance, on_main_thread, method, arguments))
        try:
            return await call.ended
        except asyncio.CancelledError:
            self._abandon(number, call)
            raise
        finally:
            del self._calls[number]
            if call.excuses:
                call.excuse(-call.excuses)
            for question in call.questions:
                question.cancel()

    def drop(self, instance: int) -> None:
        if self._loading.done():
            self._send(messages.Drop(instance))
        if self.is_retired and not self.load:
            self._spawn(self.close())

    async def close(self) -> None:
        """It gets a moment to flush the user's files and run their exit handlers."""
        self._loading.cancel()
        await asyncio.wait([self._loading])
        if not hasattr(self, "_process"):
            return
        assert self._process.stdin
        self.has_ended = True
        self._process.stdin.close()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        finally:
            self._kill()
        await self._process.wait()
        for task in self._tasks:
            task.cancel()

    async def _load(self, load: messages.Load) -> EnvError | None:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-c", _PROGRAM, *map(str, sys.path)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            self.has_ended = True
            return EnvError.of(error)
        self._spawn(self._listen())
        arguments = pickle.dumps((load,))
        notice = asyncio.get_running_loop().call_later(
            SLOW_LOAD_SECONDS, log.warning, "Waiting for a worker to load %s.", self._source.settings.name
        )
        try:
            ended = await self.call(0, True, messages.LOAD, arguments)
        except EnvError as error:
            return error
        except Displaced:
            return self._crash()
        finally:
            notice.cancel()
        if isinstance(result := pickle.loads(ended.result), EnvError):
            self._kill()
            return result
        self.irreversible = result
        if self._is_shared:
            self._spawn(self._watch())
        return None

    def _spawn(self, coroutine: Any, context: contextvars.Context | None = None) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine, context=context or contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _send(self, message: Any) -> None:
        if self.has_ended:
            return
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(messages.framed(message))

    async def _listen(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                size = int.from_bytes(await self._process.stdout.readexactly(messages.HEADER))
                self._take(pickle.loads(await self._process.stdout.readexactly(size)))
        if self.has_ended:
            return
        self.has_failed = True
        self._kill()
        await self._process.wait()
        running = self._running()
        if len(running) == 1:
            running[0].ended.set_exception(self._crash())
        self._displace_all()

    def _crash(self) -> EnvError:
        return EnvError(f"its process was lost (exit code {self._process.returncode})")

    def _take(self, message: Any) -> None:
        self._heard_at = time.monotonic()
        call = self._calls.get(getattr(message, "number", -1))
        match message:
            case Started() if call:
                call.started = message
                call.started_at = self._heard_at
            case Ended() if call and not call.ended.done():
                call.ended.set_result(message)
            case messages.Excused() if call:
                call.excuse(message.change)
            case messages.ModelQuestion():
                # In the context of the call, which has its episode's meter and the run's spending limit.
                task = self._spawn(self._answer(message), call.context.copy() if call else None)
                if call:
                    call.questions.append(task)
            case messages.Logged():
                logging.getLogger(message.logger).log(message.level, "%s", message.text)
            case messages.Ping():
                self._is_pinged = False
                self._stall = self._culprit = None

    async def _answer(self, asked: messages.ModelQuestion) -> None:
        model = self._source.options[asked.option]
        result: str | Exception = TimeoutError("the call that asked the model is over")
        try:
            result = await model.reply(asked.messages, asked.max_tokens, asked.temperature, asked.seed)
        except Exception as error:
            result = error
        finally:
            self._send(messages.ModelReply(asked.question, pickle.dumps(result)))

    async def _watch(self) -> None:
        while not self.has_ended:
            await asyncio.sleep(min(PING_SECONDS, self._timeout / 8))
            if self._is_pinged:
                self._look_into_stall()
            elif self._calls:
                self._is_pinged = True
                self._heard_at = time.monotonic()
                self._send(messages.Ping())
            for call in self._calls.values():
                if not call.started or self._culprit not in (None, call):
                    call.context.run(restart_deadline)

    def _look_into_stall(self) -> None:
        """The culprit is the call whose thread computes, or else the last to start on the main thread."""
        now, running = time.monotonic(), self._running()
        if not running:
            if now - self._heard_at > self._timeout:
                self._give_up("Code that outlived its call")
            return
        times = self._thread_times()
        if self._stall is None:
            self._stall = now, times
            return
        began, earlier = self._stall

        def suspicion(call: _Call) -> tuple[float, bool, float]:
            assert call.started
            computed = times.get(call.started.thread, 0.0) - earlier.get(call.started.thread, 0.0)
            return computed * (computed > BUSY * (now - began)), call.started.on_main_thread, call.started_at

        self._culprit = max(running, key=suspicion)

    def _thread_times(self) -> dict[int, float]:
        try:
            threads = psutil.Process(self._process.pid).threads()
        except psutil.Error:
            return {}
        return {thread.id: thread.user_time + thread.system_time for thread in threads}

    def _running(self) -> list[_Call]:
        return [call for call in self._calls.values() if call.started and not call.ended.done()]

    def _abandon(self, number: int, call: _Call) -> None:
        if not self._is_shared:
            self._kill()
        elif call is self._culprit:
            self._give_up(f"A call of {call.method}")
        else:
            self._send(messages.Cancel(number))

    def _give_up(self, cause: str) -> None:
        if self.has_ended:
            return
        log.warning(
            "%s held up the process of %s, which was ended. The other calls go on in a new one.",
            cause,
            self._source.settings.name,
        )
        self.has_failed = True
        self._kill()
        self._displace_all(is_explained=True)

    def _displace_all(self, *, is_explained: bool = False) -> None:
        has_run = any(call.started for call in self._calls.values())
        for call in self._calls.values():
            if not call.ended.done():
                is_suspect = not is_explained and (call.started is not None or not has_run)
                call.ended.set_exception(Displaced(is_suspect))

    def _kill(self) -> None:
        """End the worker and whatever it started."""
        if self._is_killed:  # its id may be another's by now
            return
        self.has_ended = self._is_killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
