"""An instance in a worker. If that worker ends for another's fault, the instance is made again elsewhere."""

import asyncio
import contextlib
import itertools
import pickle
import time
from dataclasses import dataclass
from typing import Any

from sapwood.core.deadlines import excused, restart_deadline
from sapwood.core.env import Action
from sapwood.envs.catalog import EnvSource
from sapwood.envs.hosts import MAX_LOSSES, EnvRaised, WorkerLost
from sapwood.envs.workers.messages import OPEN, Ended
from sapwood.envs.workers.worker import Displaced, Worker

GROWTH = 4  # of the number of shared workers, each time that one fails
MAX_SHARED = 16
WAITED_SECONDS = 0.25
WAITING_RATIO = 10  # of a function's time to its time on the processor
_SEEN_BY_THE_MODEL = ("reset", "step")


class Workers:
    """Those of one environment. Instances share up to `most_shared` of them; with 0 each has its own.

    Sharing starts with one, so that the user's code is loaded once and has one copy of its state. After a
    stall or a crash there are more, so that the next one displaces fewer instances.
    """

    def __init__(self, source: EnvSource, timeout: float, most_shared: int) -> None:
        self._source = source
        self._timeout = timeout
        self._most_shared = most_shared
        self._all: list[Worker] = []
        self.instances = itertools.count(1)

    def choose(self) -> Worker:
        living = [worker for worker in self._all if not worker.has_ended]
        failures = sum(worker.has_failed for worker in self._all)
        is_full = 0 < min(self._most_shared, GROWTH**failures) <= len(living)
        least = min(living, key=lambda worker: worker.load, default=None)
        if least and (is_full or not least.load):
            return least
        self._all.append(Worker(self._source, self._timeout, is_shared=bool(self._most_shared)))
        return self._all[-1]

    async def close(self) -> None:
        workers, self._all = self._all, []
        await asyncio.gather(*(worker.close() for worker in workers))


@dataclass
class Habits:
    """What the calls of an environment, or of one reward function, have shown so far."""

    needs_main_thread: bool = False
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    @property
    def should_overlap(self) -> bool:
        """Whether it mostly waits, as for a service, and can do so on threads."""
        waits = self.seconds > max(WAITED_SECONDS, WAITING_RATIO * self.cpu_seconds)
        return waits and not self.needs_main_thread


class WorkerHost:
    def __init__(self, workers: Workers, habits: Habits, *, on_main_thread: bool = False) -> None:
        self._workers = workers
        self._habits = habits
        self._on_main_thread = on_main_thread
        self._worker: Worker | None = None
        self._instance = 0
        self._history: list[tuple[str, bytes, bytes | None]] = []  # method, arguments, and what must repeat
        self._irreversible = set[str]()
        self._can_replay = True
        self._is_open = False

    async def open(self) -> None:
        await self.call(OPEN)

    async def call(self, method: str, *arguments: Any) -> Any:
        if method == "close":
            return await self._close()
        try:
            data = pickle.dumps(arguments)
        except Exception as error:
            raise EnvRaised.of(error) from None
        began = time.monotonic()
        try:
            ended = await self._call_anywhere(method, data)
        except asyncio.CancelledError:
            self._habits.seconds += time.monotonic() - began  # what hangs should not make others queue
            raise
        self._history.append((method, data, ended.result if method in _SEEN_BY_THE_MODEL else None))
        self._habits.seconds += ended.seconds
        self._habits.cpu_seconds += ended.cpu_seconds
        if any(self._is_irreversible(argument) for argument in arguments):
            self._can_replay = False
        return _result(ended.result)

    async def release(self) -> None:
        self._leave()

    async def _call_anywhere(self, method: str, data: bytes) -> Ended:
        suspicions = 0
        while suspicions < MAX_LOSSES:
            try:
                if self._worker is None:
                    await self._settle()
                return await self._call_here(method, data)
            except Displaced as displaced:
                suspicions += displaced.is_suspect
            except _WrongThread:
                with contextlib.suppress(EnvRaised):
                    await self._close()
            self._leave()
            may_have_run = any(self._is_irreversible(argument) for argument in pickle.loads(data))
            if may_have_run or not self._can_replay:
                break
        raise WorkerLost

    async def _settle(self) -> None:
        """Take a place in a worker, and bring a new instance there to the state that this one had."""
        self._worker = worker = self._workers.choose()
        worker.load += 1
        self._instance = next(self._workers.instances)
        with excused():
            await worker.loaded()
        self._irreversible = worker.irreversible
        self._on_main_thread |= self._habits.needs_main_thread
        for method, data, earlier in self._history:
            result = (await self._call_here(method, data)).result
            if earlier and pickle.loads(result) != pickle.loads(earlier):
                raise WorkerLost
            restart_deadline()

    async def _call_here(self, method: str, data: bytes) -> Ended:
        assert self._worker
        ended = await self._worker.call(self._instance, self._on_main_thread, method, data)
        if method == OPEN:
            self._is_open = pickle.loads(ended.result) is None
        if ended.needs_main_thread:
            self._habits.needs_main_thread = True
            raise _WrongThread
        return ended

    async def _close(self) -> None:
        """An instance whose worker has ended has nothing left to close."""
        if self._worker and self._is_open:
            with contextlib.suppress(Displaced):
                ended = await self._worker.call(
                    self._instance, self._on_main_thread, "close", pickle.dumps(())
                )
                _result(ended.result)

    def _leave(self) -> None:
        if self._worker:
            self._worker.load -= 1
            self._worker.drop(self._instance)
        self._worker = None
        self._is_open = False

    def _is_irreversible(self, argument: Any) -> bool:
        calls = argument.calls if isinstance(argument, Action) else ()
        return any(call.name in self._irreversible for call in calls)


class _WrongThread(Exception):
    """The call has to be made again, on the main thread."""


def _result(data: bytes) -> Any:
    try:
        result = pickle.loads(data)
    except Exception as error:
        raise EnvRaised.of(error) from None
    if isinstance(result, EnvRaised):
        raise result
    return result
