"""One worker, as the training process sees it: its calls, and which of them is at fault when it stalls."""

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
from sapwood.envs.workers.messages import CallEnded, CallStarted

log = logging.getLogger(__name__)

PING_SECONDS = 0.25
MIN_PINGS_PER_TIMEOUT = 8
EXIT_SECONDS = 2.5
MIN_BUSY_SHARE = 0.03  # of a stall, that the thread which causes it computes for on a loaded machine
SLOW_LOAD_SECONDS = 30.0

# It finds modules where the training process does.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from sapwood.envs.workers.server import main
main()
"""


class CallDisplaced(Exception):
    """The worker ended under a call that is not known to be the cause."""

    def __init__(self, is_suspect: bool) -> None:
        self.is_suspect = is_suspect


@dataclass(eq=False)
class _PendingCall:
    method: str
    ended: asyncio.Future[CallEnded]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # with its deadline
    started: CallStarted | None = None
    started_at: float = 0.0
    pauses: int = 0  # of its deadline, that the worker has begun and not ended
    model_requests: list[asyncio.Task[None]] = field(default_factory=list)

    def count_pause(self, change: int) -> None:
        self.pauses += change
        self.context.run(count_pause, change)


@dataclass(frozen=True)
class _Stall:
    """When a worker stopped answering pings, and each thread's time on the processor then."""

    began: float
    cpu_seconds: dict[int, float]


class WorkerProcess:
    """A process in which many calls run at once.

    A call's deadline runs only while it has started and no other call holds the worker up. This is no
    `ChildProcess`, as that blocks: a stalled worker must not hold up the training process's event loop.
    """

    def __init__(self, source: EnvSource, timeout: float, request: messages.LoadEnv) -> None:
        self._source = source
        self._timeout = timeout
        self._is_shared = request.is_shared
        self._process: asyncio.subprocess.Process
        self._calls: dict[int, _PendingCall] = {}
        self._call_numbers = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._awaits_ping = False
        self._heard_at = time.monotonic()
        self._stall: _Stall | None = None
        self._stalling_call: _PendingCall | None = None
        self._is_killed = False
        self.has_ended = False
        self.has_failed = False  # it stalled or crashed
        self.is_retired = False  # it takes no new instance, and ends with its last
        self.irreversible_tools = set[str]()
        self.instance_count = 0
        self._loading = self._spawn(self._load(request))

    async def loaded(self) -> None:
        """Wait until it has loaded the user's code. Raises `EnvError` if it cannot."""
        error = await asyncio.shield(self._loading)  # other callers wait for the same task
        if error:
            raise error

    async def call(self, instance: int, on_main_thread: bool, method: str, arguments: bytes) -> CallEnded:
        """Call a method of an instance. Raises `CallDisplaced`, or `EnvError` if it crashed the worker."""
        if self.has_ended:
            raise CallDisplaced(is_suspect=False)
        number = next(self._call_numbers)
        call = _PendingCall(method, asyncio.get_running_loop().create_future())
        self._calls[number] = call
        self._send(messages.CallRequest(number, instance, on_main_thread, method, arguments))
        try:
            return await call.ended
        except asyncio.CancelledError:
            self._abandon(number, call)
            raise
        finally:
            del self._calls[number]
            # The worker may not end the pauses that it began, so end them here, or the caller's
            # deadline never runs again.
            if call.pauses:
                call.count_pause(-call.pauses)
            for request in call.model_requests:
                request.cancel()

    def drop(self, instance: int) -> None:
        """Have the worker forget an instance."""
        if self._loading.done():
            self._send(messages.DropInstance(instance))
        if self.is_retired and not self.instance_count:
            self._spawn(self.close())

    async def close(self) -> None:
        """End the worker, which gets a moment to flush the user's files and run their exit handlers."""
        self._loading.cancel()
        await asyncio.wait([self._loading])
        if not hasattr(self, "_process"):  # it never started
            return
        assert self._process.stdin
        self.has_ended = True
        self._process.stdin.close()  # the worker exits at the end of its input
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        finally:
            self._kill()
        await self._process.wait()
        for task in self._tasks:
            task.cancel()

    async def _load(self, request: messages.LoadEnv) -> EnvError | None:
        # Unbuffered, so that what the user's code printed is not lost if the worker is killed.
        command = [sys.executable, "-u", "-c", _PROGRAM, *map(str, sys.path)]
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,  # so that Ctrl-C spares it, and `_kill` reaches its children
            )
        except OSError as error:
            self.has_ended = True
            return EnvError.of(error)
        self._spawn(self._listen())
        arguments = pickle.dumps((request,))
        notice = asyncio.get_running_loop().call_later(
            SLOW_LOAD_SECONDS, log.warning, "Waiting for a worker to load %s.", self._source.settings.name
        )
        try:
            ended = await self.call(
                instance=0, on_main_thread=True, method=messages.LOAD, arguments=arguments
            )
        except EnvError as error:
            return error
        except CallDisplaced:
            return self._crash_error()
        finally:
            notice.cancel()
        result = pickle.loads(ended.result)
        if isinstance(result, EnvError):
            self._kill()
            return result
        self.irreversible_tools = result
        if self._is_shared:  # in a worker of its own, a call can hold up no other
            self._spawn(self._watch_for_stalls())
        return None

    def _spawn(self, coroutine: Any, context: contextvars.Context | None = None) -> asyncio.Task[Any]:
        """Start a task, by default in an empty context, so that it is under no caller's deadline."""
        task = asyncio.create_task(coroutine, context=context or contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Messages.

    def _send(self, message: Any) -> None:
        if self.has_ended:
            return
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(messages.frame_message(message))

    async def _listen(self) -> None:
        stdout = self._process.stdout
        assert stdout
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                header = await stdout.readexactly(messages.HEADER_BYTES)
                data = await stdout.readexactly(int.from_bytes(header))
                self._handle(pickle.loads(data))
        if self.has_ended:
            return
        # It crashed. A call that ran alone is the cause, and any others are made again elsewhere.
        self.has_failed = True
        self._kill()
        await self._process.wait()
        running = self._running_calls()
        if len(running) == 1:
            running[0].ended.set_exception(self._crash_error())
        self._displace_all()

    def _crash_error(self) -> EnvError:
        return EnvError(f"its process was lost (exit code {self._process.returncode})")

    def _handle(self, message: Any) -> None:
        self._heard_at = time.monotonic()
        call = self._calls.get(getattr(message, "number", -1))  # None if it has been abandoned
        match message:
            case CallStarted() if call:
                call.started = message
                call.started_at = self._heard_at
            case CallEnded() if call and not call.ended.done():
                call.ended.set_result(message)
            case messages.DeadlinePaused() if call:
                call.count_pause(message.change)
            case messages.CallModel():
                # In the context of the call, which has its episode's meter and the run's spending limit.
                task = self._spawn(self._call_model(message), call.context.copy() if call else None)
                if call:
                    call.model_requests.append(task)
            case messages.LogMessage():
                logging.getLogger(message.logger).log(message.level, "%s", message.text)
            case messages.Ping():
                self._awaits_ping = False
                self._stall = None
                self._stalling_call = None

    async def _call_model(self, request: messages.CallModel) -> None:
        model = self._source.options[request.option]
        # This stands if the task is cancelled, as the worker's thread still waits for a reply.
        result: str | Exception = TimeoutError("the call that asked the model is over")
        try:
            result = await model.reply(
                request.messages, request.max_tokens, request.temperature, request.seed
            )
        except Exception as error:
            result = error
        finally:
            self._send(messages.ModelReply(request.request_id, pickle.dumps(result)))

    # Stalls.

    async def _watch_for_stalls(self) -> None:
        """Ping the worker's main thread, and keep calls from timing out while another one holds it up."""
        while not self.has_ended:
            await asyncio.sleep(min(PING_SECONDS, self._timeout / MIN_PINGS_PER_TIMEOUT))
            if self._awaits_ping:
                self._find_stalling_call()
            elif self._calls:
                self._awaits_ping = True
                self._heard_at = time.monotonic()
                self._send(messages.Ping())
            for call in self._calls.values():
                # A call that is queued, or that waits behind the one at fault, must not run out of time.
                if not call.started or self._stalling_call not in (None, call):
                    call.context.run(restart_deadline)

    def _find_stalling_call(self) -> None:
        """Find the call that holds the worker up: one that computes, or else the last on the main thread."""
        now = time.monotonic()
        running = self._running_calls()
        if not running:
            if now - self._heard_at > self._timeout:
                self._end_stall("Code that outlived its call")
            return
        # The blame may fall on a call that cannot time out. Only a pause on the main thread excuses a stall.
        is_excused = any(call.pauses and call.started and call.started.on_main_thread for call in running)
        if now - self._heard_at > 2 * self._timeout and not is_excused:
            self._end_stall("Code that outlived its call", is_explained=False)
            return
        cpu_seconds = self._thread_cpu_seconds()
        # It takes two readings of the threads' times to see which of them computes.
        if self._stall is None:
            self._stall = _Stall(now, cpu_seconds)
            return
        stall = self._stall

        def suspicion(call: _PendingCall) -> tuple[float, bool, float]:
            assert call.started
            thread = call.started.thread
            computed = cpu_seconds.get(thread, 0.0) - stall.cpu_seconds.get(thread, 0.0)
            if computed <= MIN_BUSY_SHARE * (now - stall.began):
                computed = 0.0
            return computed, call.started.on_main_thread, call.started_at

        self._stalling_call = max(running, key=suspicion)

    def _thread_cpu_seconds(self) -> dict[int, float]:
        try:
            threads = psutil.Process(self._process.pid).threads()
        except psutil.Error:
            return {}
        return {thread.id: thread.user_time + thread.system_time for thread in threads}

    def _running_calls(self) -> list[_PendingCall]:
        return [call for call in self._calls.values() if call.started and not call.ended.done()]

    def _abandon(self, number: int, call: _PendingCall) -> None:
        """Stop a call that its caller has given up on, with as little harm to the others as can be."""
        if not self._is_shared:
            self._kill()
        elif call is self._stalling_call:
            self._end_stall(f"A call of {call.method}")
        else:
            self._send(messages.CancelCall(number))

    def _end_stall(self, cause: str, *, is_explained: bool = True) -> None:
        if self.has_ended:
            return
        log.warning(
            "%s held up the process of %s, which was ended. The other calls go on in a new one.",
            cause,
            self._source.settings.name,
        )
        self.has_failed = True
        self._kill()
        self._displace_all(is_explained=is_explained)

    def _displace_all(self, *, is_explained: bool = False) -> None:
        any_started = any(call.started for call in self._calls.values())
        for call in self._calls.values():
            if not call.ended.done():
                # If none had started, all are suspects, or a worker that always dies would be tried for ever.
                may_be_cause = call.started is not None or not any_started
                call.ended.set_exception(CallDisplaced(is_suspect=may_be_cause and not is_explained))

    def _kill(self) -> None:
        """End the worker and whatever it started."""
        if self._is_killed:  # its id may be another's by now
            return
        self._is_killed = True
        self.has_ended = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
