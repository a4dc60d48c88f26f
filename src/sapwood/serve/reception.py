"""The endpoint as the training loop's supply of episodes."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sapwood.proxy.codec import Interpreter
from sapwood.proxy.listener import Listener
from sapwood.rollout.table import Room
from sapwood.serve.desk import Desk
from sapwood.serve.endpoint import Endpoint
from sapwood.train.algorithm import Algorithm
from sapwood.train.buffer import RolloutBatch
from sapwood.train.sources import MakeSource, RolloutSource

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent

log = logging.getLogger(__name__)


class Reception:
    """It listens from the first step on. A client that comes sooner waits in the socket's queue."""

    dealt = 0

    def __init__(self, bound: socket.socket, key: str | None, on_ready: Callable[[str], None] | None) -> None:
        self._bound, self._key, self._on_ready = bound, key, on_ready
        self._desk: Desk | None = None
        self._listener: Listener | None = None

    @contextlib.contextmanager
    def __call__(self, agent: "LocalAgent") -> Iterator[MakeSource]:
        recipe, interpreter = agent.run.recipe, Interpreter(agent.client)

        def supply(algorithm: Algorithm, _: Room) -> RolloutSource:
            if self._desk is None:
                self._desk = Desk(recipe, interpreter, algorithm)
                self._endpoint = Endpoint(recipe, interpreter, self._desk, self._key)
            self._desk.algorithm = algorithm
            return self

        try:
            yield supply
            if self._listener and recipe.serve.linger:
                log.info(
                    "The model is saved. /v1 answers with it, until it is idle for %g s.", recipe.serve.linger
                )
                with contextlib.suppress(KeyboardInterrupt):
                    agent.run_until_complete(self._endpoint.until_quiet(recipe.serve.linger))
        finally:
            if self._listener:
                agent.run.wait(self._listener.close())

    async def take(self, step: int, version: int) -> RolloutBatch:
        assert self._desk
        if self._listener is None:
            self._listener = Listener(self._endpoint.app, self._bound)
            self._desk.open_connections = self._listener.clients
            log.info(
                "Ready. Give each episode the base URL %s/tasks/TASK/episodes/EPISODE/v1, "
                "and POST its reward to /reward under that. Run each task %d times.",
                self._listener.url,
                self._desk.algorithm.settings.group_size,
            )
            if self._on_ready:
                self._on_ready(self._listener.url)
        return await self._desk.take(step, version)

    async def close(self) -> None:
        """Episodes go on from one stage into the next."""
