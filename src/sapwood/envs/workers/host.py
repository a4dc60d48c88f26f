"""An instance in a worker. If that worker ends for another's fault, the instance is made again elsewhere."""

import asyncio
import contextlib
import itertools
import pickle
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from sapwood.core.deadlines import deadline_paused, restart_deadline
from sapwood.core.env import Action
from sapwood.core.episode import Failure
from sapwood.core.redaction import remembered
from sapwood.envs.catalog import EnvSource
from sapwood.envs.errors.tool_errors import BUG_NOTE, ToolBugStep
from sapwood.envs.hosts import MAX_WORKER_LOSSES, EnvError, WorkerLost
from sapwood.envs.workers.fingerprint import EnvFingerprint
from sapwood.envs.workers.messages import OPEN, Ended, Load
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
        self.original: EnvFingerprint | None = None

    @property
    def holds_rewards(self) -> bool:
        return bool(self._source.rewards)

    def choose(self) -> Worker:
        living = [worker for worker in self._all if not (worker.has_ended or worker.is_retired)]
        failures = sum(worker.has_failed for worker in self._all)
        is_full = 0 < min(self._most_shared, GROWTH**failures) <= len(living)
        least = min(living, key=lambda worker: worker.load, default=None)
        if least and (is_full or not least.load):
            return least
        is_shared = bool(self._most_shared)
        load = Load(self._source.settings, remembered(), self.original, is_shared, is_first=not self._all)
        self._all.append(Worker(self._source, self._timeout, load))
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
    fails_anywhere: set[str] = field(default_factory=set)  # kinds of error that the main thread met too
    on_threads: set[asyncio.Future[None]] = field(default_factory=set)  # one for each call now running there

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
            raise EnvError.of(error) from None
        began = time.monotonic()
        try:
            ended = await self._call_anywhere(method, data)
            if not self._on_main_thread and self._may_repeat(data):
                ended = await self._with_a_second_opinion(method, data, ended)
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
        while suspicions < MAX_WORKER_LOSSES:
            try:
                if self._worker is None:
                    await self._settle()
                return await self._call_here(method, data)
            except Displaced as displaced:
                suspicions += displaced.is_suspect
            except _WrongThread:
                with contextlib.suppress(EnvError):
                    await self._close()
            self._leave()
            if not self._may_repeat(data):
                break
        raise WorkerLost

    async def _with_a_second_opinion(self, method: str, data: bytes, ended: Ended) -> Ended:
        """Try a failed call on the main thread, with a new instance, which takes over if it succeeds."""
        kind = _kind_of_error(ended.result)
        if kind is None or kind in self._habits.fails_anywhere:
            return ended
        other = WorkerHost(self._workers, self._habits, on_main_thread=True)
        other._history = self._history
        restart_deadline()
        try:
            again = ended
            with contextlib.suppress(WorkerLost, EnvError):
                again = await other._call_anywhere(method, data)
            if _kind_of_error(again.result) is None:
                self._swap_instances(other)
                ended = again
            else:
                self._habits.fails_anywhere.add(kind)
            with contextlib.suppress(EnvError):
                await other._close()
        finally:
            other._leave()
        return ended

    def _swap_instances(self, other: "WorkerHost") -> None:
        self._worker, other._worker = other._worker, self._worker
        self._instance, other._instance = other._instance, self._instance
        self._is_open, other._is_open = other._is_open, self._is_open
        self._on_main_thread, other._on_main_thread = other._on_main_thread, self._on_main_thread

    async def _settle(self) -> None:
        """Take a place in a worker, and bring a new instance there to the state that this one had."""
        self._worker = worker = self._workers.choose()
        worker.load += 1
        self._instance = next(self._workers.instances)
        with deadline_paused():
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
        if self._habits.needs_main_thread and not self._on_main_thread and self._may_repeat(data):
            raise _WrongThread
        async with self._turn():
            ended = await self._worker.call(self._instance, self._on_main_thread, method, data)
        if method == OPEN:
            self._is_open = pickle.loads(ended.result) is None
        if ended.needs_main_thread:
            self._habits.needs_main_thread = True
            # Reward functions begin on the main thread, so what they have cached belongs to it.
            self._worker.is_retired |= ended.has_bound_objects and not self._workers.holds_rewards
            raise _WrongThread
        return ended

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """After a move to the main thread, wait for the calls on threads: they may hold a shared loop."""
        on_threads = self._habits.on_threads
        if self._on_main_thread:
            while self._habits.needs_main_thread and on_threads:
                with deadline_paused():
                    await asyncio.wait(on_threads)
            yield
            return
        over = asyncio.get_running_loop().create_future()
        on_threads.add(over)
        try:
            yield
        finally:
            on_threads.remove(over)
            over.set_result(None)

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

    def _may_repeat(self, data: bytes) -> bool:
        if not self._can_replay:
            return False
        return not (self._irreversible and any(map(self._is_irreversible, pickle.loads(data))))

    def _is_irreversible(self, argument: Any) -> bool:
        calls = argument.calls if isinstance(argument, Action) else ()
        return any(call.name in self._irreversible for call in calls)


class _WrongThread(Exception):
    """The call has to be made again, on the main thread."""


def _kind_of_error(data: bytes) -> str | None:
    """Its class and its place, without its message. A service's outage has nothing to do with threads."""
    try:
        result = _result(data)
    except EnvError as error:
        if error.is_outage:
            return None
        summary = error.summary
    else:
        if isinstance(result, Failure):  # a reward function's
            summary = result.summary
        elif isinstance(result, ToolBugStep):
            summary = "".join(result.observation).removesuffix(BUG_NOTE)
        else:
            return None
    return summary.partition(":")[0] + summary.rpartition("(")[2]


def _result(data: bytes) -> Any:
    try:
        result = pickle.loads(data)
    except Exception as error:
        raise EnvError.of(error) from None
    if isinstance(result, EnvError):
        raise result
    return result
