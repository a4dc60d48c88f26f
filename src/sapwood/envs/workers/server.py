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
from sapwood.envs.workers.call import Call
from sapwood.envs.workers.messages import LOAD, OPEN, Cancel, Drop, Load, ModelReply, Ping, Request
from sapwood.envs.workers.relay import Relay, RelayedLog, RelayedModel

log = logging.getLogger(__name__)

EXIT_SECONDS = 2.0  # for the user's own cleaning up


class Server:
    _source: EnvSource

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._loop = asyncio.new_event_loop()
        self._main_jobs = deque[Callable[[], None] | None]()
        self._context = contextvars.Context()  # as loading left it, with the precision of `decimal`
        self._first: Env | None = None
        self._envs: dict[int, Env] = {}
        self._tasks: dict[int, Task] = {}
        self._threads: dict[int, CallThread] = {}
        self._calls: dict[int, Call] = {}

    def run(self) -> None:
        threading.Thread(target=self._listen, name="sapwood-listen", daemon=True).start()
        while True:
            self._loop.run_forever()
            while self._main_jobs:
                if (job := self._main_jobs.popleft()) is None:
                    return self._close()
                job()

    def _listen(self) -> None:
        for message in self._relay.received():
            self._take(message)
        self._on_main_thread(None)
        # A training process that was killed cannot end a worker that hangs.
        time.sleep(EXIT_SECONDS)
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    def _take(self, message: Any) -> None:
        match message:
            case Request():
                self._start(message)
            case Cancel(number):
                self._cancel(number)
            case Drop(instance):
                self._drop(instance)
            case ModelReply():
                self._relay.answer(message)
            case Ping():
                self._loop.call_soon_threadsafe(self._relay.send, message)

    def _start(self, request: Request) -> None:
        function = functools.partial(self._carry_out, request)
        forget = functools.partial(self._calls.pop, request.number, None)
        call = self._calls[request.number] = Call(request, function, self._relay, self._loop, forget)
        job = functools.partial(self._context.copy().run, call.run)
        if request.on_main_thread:
            self._on_main_thread(job)
            return
        if request.instance not in self._threads:
            self._threads[request.instance] = CallThread()
        self._threads[request.instance].submit(job)

    def _cancel(self, number: int) -> None:
        if (call := self._calls.pop(number, None)) is None:
            return
        was_on_its_thread = call.cancel()
        if was_on_its_thread and (thread := self._threads.get(call.request.instance)):
            thread.give_up()

    def _drop(self, instance: int) -> None:
        self._envs.pop(instance, None)
        self._tasks.pop(instance, None)
        if thread := self._threads.pop(instance, None):
            thread.stop()

    def _on_main_thread(self, job: Callable[[], None] | None) -> None:
        def pause_the_loop() -> None:
            self._main_jobs.append(job)
            self._loop.stop()

        self._loop.call_soon_threadsafe(pause_the_loop)

    def _carry_out(self, request: Request) -> Any:
        arguments = pickle.loads(request.arguments)
        if request.method == LOAD:
            return self._load(*arguments)
        if request.method == OPEN:
            self._envs[request.instance] = self._source()
            return None
        arguments = [self._as_at_reset(request, one) if isinstance(one, Task) else one for one in arguments]
        return invoke(self._envs[request.instance], request.method, arguments)

    def _as_at_reset(self, request: Request, task: Task) -> Task:
        """An episode has one copy of its task, so `verify` sees what `reset` wrote into it."""
        if request.method == "reset":
            self._tasks[request.instance] = task
        own = self._tasks.get(request.instance, task)
        return own if own.id == task.id else task

    def _load(self, load: Load) -> set[str]:
        """Returns the names of the irreversible tools."""
        remember(*load.secrets)
        if load.original:
            random.setstate(load.original.before_import)
        source = find_env(load.settings, lambda _: RelayedModel(self._relay, ""))
        options = {
            name: RelayedModel(self._relay, name) if isinstance(value, ChatModel) else value
            for name, value in source.options.items()
        }
        self._source = replace(source, options=options)
        if not source.rewards and (load.is_shared or (load.is_first and load.original)):
            self._list_tasks(load)
        if load.original and not load.is_first:
            random.seed()  # or the episodes of every worker would draw the same numbers
        self._context = contextvars.copy_context()
        tools = self._first.tools if self._first else ()
        return {tool.name for tool in tools if tool.irreversible}

    def _list_tasks(self, load: Load) -> None:
        """As in the training process: episodes may count on what this has loaded or cached."""
        if load.original:
            random.setstate(load.original.before_tasks)
        self._first = env = self._source()
        has_its_own = not load.settings.tasks or reads_own_tasks(self._source.kind)
        tasks = list(env.tasks()) if has_its_own else []
        if load.original and (differences := load.original.differences(env, tasks)):
            problem = (
                f"its {' and '.join(differences)} differ from one process to the next. "
                "Seed what it draws at random, and sort what it takes from a set."
            )
            if load.is_shared:
                raise InputError(problem)
            log.warning("%s may be scored wrongly, as %s", load.settings.name, problem)

    def _close(self) -> None:
        with contextlib.suppress(Exception):  # its `close` may count on a `reset`, which it never had
            if self._first and inspect.isawaitable(closing := self._first.close()):
                self._loop.run_until_complete(closing)


def main() -> None:
    relay = Relay()
    logger = logging.getLogger("sapwood")
    logger.addHandler(RelayedLog(relay))
    logger.propagate = False
    redact_streams()
    outlive_sigterm()
    if sys.platform != "win32":  # a grader may fork a process, and count on `terminate` to end it
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    Server(relay).run()
