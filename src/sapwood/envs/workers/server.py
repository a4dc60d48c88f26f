"""A worker's program. It holds any number of instances of one environment.

The plain methods of an instance all run on one thread: its own, or the main one. The event loop of the
async methods is on the main thread, and pauses for each plain call there.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import os
import pickle
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.core.env import Env
from sapwood.core.errors import InputError
from sapwood.core.redaction import redact_streams, remember
from sapwood.core.task import Task
from sapwood.core.termination import outlive_sigterm
from sapwood.envs.catalog import EnvSource, find_env, reads_own_tasks
from sapwood.envs.hosts import CallThread, invoke
from sapwood.envs.workers.call import RunningCall
from sapwood.envs.workers.channel import ParentChannel, RelayedLog, RelayedModel
from sapwood.envs.workers.messages import (
    LOAD,
    OPEN,
    CallRequest,
    CancelCall,
    DropInstance,
    LoadEnv,
    ModelReply,
    Ping,
)

log = logging.getLogger(__name__)

EXIT_SECONDS = 2.0  # for the user's own cleaning up


class WorkerServer:
    """Takes messages on a thread of its own, and hands each call to the thread that is to run it."""

    _source: EnvSource

    def __init__(self, channel: ParentChannel) -> None:
        self._channel = channel
        self._loop = asyncio.new_event_loop()
        self._main_jobs = deque[Callable[[], None] | None]()  # None ends the worker
        self._context = contextvars.Context()  # as loading left it, with the precision of `decimal`
        self._listing_env: Env | None = None  # the instance that was asked for its tasks
        self._envs: dict[int, Env] = {}
        self._tasks: dict[int, Task] = {}
        self._threads: dict[int, CallThread] = {}
        self._calls: dict[int, RunningCall] = {}

    def run(self) -> None:
        threading.Thread(target=self._listen, name="sapwood-listen", daemon=True).start()
        while True:
            # `_on_main_thread` stops the loop whenever there is a job.
            self._loop.run_forever()
            while self._main_jobs:
                job = self._main_jobs.popleft()
                if job is None:
                    return self._close()
                job()

    def _listen(self) -> None:
        for message in self._channel.received():
            self._handle(message)
        self._on_main_thread(None)
        # A training process that was killed cannot end a worker that hangs.
        time.sleep(EXIT_SECONDS)
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    def _handle(self, message: Any) -> None:
        match message:
            case CallRequest():
                self._start(message)
            case CancelCall(number):
                self._cancel(number)
            case DropInstance(instance):
                self._drop(instance)
            case ModelReply():
                self._channel.deliver(message)
            case Ping():
                self._loop.call_soon_threadsafe(self._channel.send, message)

    def _start(self, request: CallRequest) -> None:
        function = functools.partial(self._execute, request)
        forget = functools.partial(self._calls.pop, request.number, None)
        call = RunningCall(request, function, self._channel, self._loop, on_end=forget)
        self._calls[request.number] = call
        # Each call has a copy, so that the context variables which it sets reach no other call.
        job = functools.partial(self._context.copy().run, call.run)
        if request.on_main_thread:
            self._on_main_thread(job)
            return
        if request.instance not in self._threads:
            self._threads[request.instance] = CallThread()
        self._threads[request.instance].submit(job)

    def _cancel(self, number: int) -> None:
        call = self._calls.pop(number, None)
        if call is None:
            return
        was_on_its_thread = call.cancel()
        thread = self._threads.get(call.request.instance)
        if was_on_its_thread and thread:
            thread.mark_stuck()

    def _drop(self, instance: int) -> None:
        self._envs.pop(instance, None)
        self._tasks.pop(instance, None)
        thread = self._threads.pop(instance, None)
        if thread:
            thread.stop()

    def _on_main_thread(self, job: Callable[[], None] | None) -> None:
        """Run a job outside the event loop, since the user's code may want to run a loop of its own."""

        def pause_the_loop() -> None:
            self._main_jobs.append(job)
            self._loop.stop()

        self._loop.call_soon_threadsafe(pause_the_loop)

    def _execute(self, request: CallRequest) -> Any:
        arguments = pickle.loads(request.arguments)
        if request.method == LOAD:
            return self._load(*arguments)
        if request.method == OPEN:
            self._envs[request.instance] = self._source()
            return None
        arguments = [
            self._episode_task(request, argument) if isinstance(argument, Task) else argument
            for argument in arguments
        ]
        return invoke(self._envs[request.instance], request.method, arguments)

    def _episode_task(self, request: CallRequest, task: Task) -> Task:
        """An episode has one copy of its task, so `verify` sees what `reset` wrote into it."""
        if request.method == "reset":
            self._tasks[request.instance] = task
        kept = self._tasks.get(request.instance, task)
        return kept if kept.id == task.id else task

    def _load(self, load: LoadEnv) -> set[str]:
        """Import the user's code, and give the names of the irreversible tools."""
        remember(*load.secrets)
        if load.fingerprint:
            random.setstate(load.fingerprint.before_import)
        # No model is loaded here. Each is then replaced by one that knows the name of its option.
        source = find_env(load.settings, lambda _: RelayedModel(self._channel, ""))
        options = {
            name: RelayedModel(self._channel, name) if isinstance(value, ChatModel) else value
            for name, value in source.options.items()
        }
        self._source = replace(source, options=options)
        if not source.rewards and (load.is_shared or (load.is_first and load.fingerprint)):
            self._list_tasks(load)
        if load.fingerprint and not load.is_first:
            random.seed()  # or the episodes of every worker would draw the same numbers
        self._context = contextvars.copy_context()
        tools = self._listing_env.tools if self._listing_env else ()
        return {tool.name for tool in tools if tool.irreversible}

    def _list_tasks(self, load: LoadEnv) -> None:
        """List the tasks as the training process did: episodes may count on what that loads or caches."""
        if load.fingerprint:
            random.setstate(load.fingerprint.before_tasks)
        env = self._source()
        self._listing_env = env
        has_own_tasks = not load.settings.tasks or reads_own_tasks(self._source.kind)
        tasks = list(env.tasks()) if has_own_tasks else []
        differences = load.fingerprint.differences(env, tasks) if load.fingerprint else []
        if not differences:
            return
        problem = (
            f"its {' and '.join(differences)} differ from one process to the next. "
            "Seed what it draws at random, and sort what it takes from a set."
        )
        if load.is_shared:
            raise InputError(problem)
        log.warning("%s may be scored wrongly, as %s", load.settings.name, problem)

    def _close(self) -> None:
        if self._listing_env is None:
            return
        with contextlib.suppress(Exception):  # its `close` may count on a `reset`, which it never had
            closing = self._listing_env.close()
            if inspect.isawaitable(closing):
                self._loop.run_until_complete(closing)


def main() -> None:
    channel = ParentChannel()
    logger = logging.getLogger("sapwood")
    logger.addHandler(RelayedLog(channel))
    logger.propagate = False
    redact_streams()
    outlive_sigterm()
    if sys.platform != "win32":  # a grader may fork a process, and count on `terminate` to end it
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    WorkerServer(channel).run()
