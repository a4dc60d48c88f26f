"""A pool of Ray actors of a fixed size: one that dies is replaced."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import ray

from sapwood.core.errors import InputError, RunError, SapwoodError
from sapwood.envs.hosts import WorkerLost

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
MAX_CONCURRENCY = 10_000  # calls that one actor may have in flight, which is meant as no limit
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,  # by Ray's own monitor
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
)


class ActorBase:
    """The base class of the actors in a pool."""

    async def wait_forever(self) -> None:
        """Never return, so that its caller learns of a death at once."""
        await asyncio.Event().wait()


@dataclass(eq=False)
class PooledActor:
    """The training process's handle on one actor."""

    actor: Any
    load: int = 0  # the episodes that it hosts
    lost: bool = False
    node: tuple[str, int] | None = None  # the address of its Ray node, where that is watched

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the actor. Raises what the method raises, or `WorkerLost` if the actor is dead."""
        if self.lost:
            raise WorkerLost
        reference = getattr(self.actor, method).remote(*arguments)
        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            # Ray wraps the method's exception, and callers handle the original.
            raise error.cause from None
        except _DEATHS:
            self.kill()
            raise WorkerLost from None
        except asyncio.CancelledError:
            if not self.lost:
                ray.cancel(reference)
            raise

    def kill(self) -> None:
        """Kill it even if it only seems dead: it must not come back once another has its episodes."""
        if not self.lost:
            self.lost = True
            ray.kill(self.actor)


class ActorPool:
    """Starts, prepares and replaces actors. `what` names one in messages, and `prepare` sets a new one up."""

    def __init__(
        self,
        what: str,
        kind: type[ActorBase],
        prepare: Callable[[PooledActor], Awaitable[None]],
        timeout: float,
        **resources: float,
    ) -> None:
        self._what = what
        self._prepare = prepare
        self._timeout = timeout
        self._kind = ray.remote(kind).options(
            scheduling_strategy="SPREAD", max_concurrency=MAX_CONCURRENCY, **resources
        )
        self._members: list[PooledActor] = []
        self._supervisors: list[asyncio.Task[None]] = []
        self._failure: SapwoodError | None = None
        self._waiting: list[asyncio.Future[None]] = []

    @property
    def ready(self) -> list[PooledActor]:
        return [member for member in self._members if not member.lost]

    async def start(self, size: int) -> None:
        self._supervisors = [asyncio.create_task(self._supervise_one()) for _ in range(size)]
        await self.until(lambda: len(self.ready) == size, self._timeout)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Wait until `condition` holds. While no actor is ready, the pool's own timeout applies instead."""
        while not condition():
            if self._failure:
                raise self._failure
            change = asyncio.get_running_loop().create_future()
            self._waiting.append(change)
            try:
                await asyncio.wait_for(change, timeout if self.ready else self._timeout)
            except TimeoutError:
                raise RunError(
                    f"Only {len(self.ready)} of {len(self._supervisors)} {self._what}s have started within "
                    "cluster.timeout. "
                    f"The cluster has {_free_resources()} free. Add nodes, or ask for fewer."
                ) from None

    def notify(self) -> None:
        """Have every `until` test its condition again."""
        for change in self._waiting:
            if not change.done():
                change.set_result(None)
        self._waiting.clear()

    async def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def _supervise_one(self) -> None:
        """Keep one place in the pool filled, until the pool fails or closes."""
        failed_starts = 0
        while not self._failure:
            member = PooledActor(self._kind.remote())
            try:
                failed_starts += 1  # until it has been prepared
                await self._prepare(member)
                failed_starts = 0
                self._members = [*self.ready, member]
                self.notify()
                await member.call("wait_forever")  # which ends only by raising `WorkerLost`
            except WorkerLost:
                log.warning("A %s was lost. Another takes its place, and its work is done again.", self._what)
                if failed_starts == MAX_FAILED_STARTS:
                    self._failure = RunError(
                        f"The {self._what}s die as they start. Install this Sapwood on every node."
                    )
            except Exception as error:
                fix = "Every node needs the recipe's files and models, at the same paths."
                self._failure = InputError(f"A {self._what} could not start: {str(error).rstrip('.')}. {fix}")
            finally:
                member.kill()
                self.notify()


def _free_resources() -> str:
    resources = ray.available_resources()
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
