"""A number of actors that is kept up: one that dies is replaced."""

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
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,  # by Ray's own monitor
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
)


class Worker:
    """What an actor of a crew derives from."""

    async def vigil(self) -> None:
        """Never returns, so that its caller learns of a death at once."""
        await asyncio.Event().wait()


@dataclass(eq=False)
class Member:
    actor: Any
    load: int = 0
    lost: bool = False

    async def call(self, method: str, *arguments: Any) -> Any:
        if self.lost:
            raise WorkerLost
        reference = getattr(self.actor, method).remote(*arguments)
        try:
            return await reference
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except _DEATHS:
            self.dismiss()
            raise WorkerLost from None
        except asyncio.CancelledError:
            if not self.lost:
                ray.cancel(reference)
            raise

    def dismiss(self) -> None:
        """Also if it only seems dead, as it must not come back to find its episodes played by another."""
        if not self.lost:
            self.lost = True
            ray.kill(self.actor)


class ActorPool:
    def __init__(
        self,
        what: str,
        kind: type[Worker],
        prepare: Callable[[Member], Awaitable[None]],
        timeout: float,
        **resources: float,
    ) -> None:
        self._what, self._prepare, self._timeout = what, prepare, timeout
        self._kind = ray.remote(kind).options(
            scheduling_strategy="SPREAD", max_concurrency=10_000, **resources
        )
        self._members: list[Member] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._failure: SapwoodError | None = None
        self._waiting: list[asyncio.Future[None]] = []

    @property
    def ready(self) -> list[Member]:
        return [member for member in self._members if not member.lost]

    async def start(self, size: int) -> None:
        self._keepers = [asyncio.create_task(self._keep_one()) for _ in range(size)]
        await self.until(lambda: len(self.ready) == size, self._timeout)

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Waits as long as any member is ready, unless there is a `timeout`."""
        while not condition():
            if self._failure:
                raise self._failure
            self._waiting.append(news := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait_for(news, timeout if self.ready else self._timeout)
            except TimeoutError:
                raise RunError(
                    f"Only {len(self.ready)} of {len(self._keepers)} {self._what}s have started within "
                    "cluster.timeout. "
                    f"The cluster has {_free()} free. Add nodes, or ask for fewer."
                ) from None

    def notify(self) -> None:
        waiting, self._waiting = self._waiting, []
        for news in waiting:
            if not news.done():
                news.set_result(None)

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep_one(self) -> None:
        failed_starts = 0
        while not self._failure:
            member = Member(self._kind.remote())
            try:
                failed_starts += 1
                await self._prepare(member)
                failed_starts = 0
                self._members = [*self.ready, member]
                self.notify()
                await member.call("vigil")
            except WorkerLost:
                log.warning("A %s was lost. Another takes its place, and its work is done again.", self._what)
                if failed_starts == MAX_FAILED_STARTS:
                    self._failure = RunError(
                        f"The {self._what}s die as they start. Install this Sapwood on every node."
                    )
            except Exception as error:
                mend = "Every node needs the recipe's files and models, at the same paths."
                self._failure = InputError(
                    f"A {self._what} could not start: {str(error).rstrip('.')}. {mend}"
                )
            finally:
                member.dismiss()
                self.notify()


def _free() -> str:
    resources = ray.available_resources()
    return f"{resources.get('CPU', 0):g} CPUs and {resources.get('GPU', 0):g} GPUs"
