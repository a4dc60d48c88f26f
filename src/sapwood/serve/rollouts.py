"""The server as the training loop's source of rollouts."""

import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sapwood.algorithms.method import Method
from sapwood.proxy.codec import MessageCodec
from sapwood.proxy.listener import Listener
from sapwood.serve.app import ServeApp
from sapwood.serve.episode_queue import EpisodeQueue
from sapwood.train.buffer import RolloutBatch
from sapwood.train.sources import MakeSource, RolloutSource

if TYPE_CHECKING:
    from sapwood.runtime.local_agent import LocalAgent

log = logging.getLogger(__name__)


class ServedRollouts:
    """A `RolloutSource` whose episodes are played by outside agents.

    It listens from the first step on. A client that comes sooner waits in the socket's queue.
    """

    tasks_started = 0

    def __init__(self, bound: socket.socket, key: str | None, on_ready: Callable[[str], None] | None) -> None:
        self._bound = bound
        self._key = key
        self._on_ready = on_ready
        self._queue: EpisodeQueue | None = None
        self._listener: Listener | None = None

    @contextlib.contextmanager
    def __call__(self, agent: "LocalAgent") -> Iterator[MakeSource]:
        """Serve the agent's model while the block trains it, and for `serve.linger` after that."""
        recipe = agent.run.recipe
        codec = MessageCodec(agent.client)

        def make_source(method: Method, *_: object) -> RolloutSource:
            # Each stage asks for a source. They share one queue, as open episodes outlast a stage.
            if self._queue is None:
                self._queue = EpisodeQueue(recipe, codec, method)
                self._app = ServeApp(recipe, codec, self._queue, self._key)
            self._queue.method = method
            return self

        try:
            yield make_source
            if self._listener and recipe.serve.linger:
                log.info(
                    "The model is saved. /v1 answers with it, until it is idle for %g s.", recipe.serve.linger
                )
                with contextlib.suppress(KeyboardInterrupt):
                    agent.run_until_complete(self._app.wait_until_idle(recipe.serve.linger))
        finally:
            if self._listener:
                agent.run.wait(self._listener.close())

    async def collect(self, step: int, version: int) -> RolloutBatch:
        assert self._queue
        if self._listener is None:
            self._listener = Listener(self._app.asgi, self._bound)
            self._queue.open_connections = self._listener.clients
            log.info(
                "Ready. Give each episode the base URL %s/tasks/TASK/episodes/EPISODE/v1, "
                "and POST its reward to /reward under that. Run each task %d times.",
                self._listener.url,
                self._queue.method.settings.group_size,
            )
            if self._on_ready:
                self._on_ready(self._listener.url)
        return await self._queue.take(step, version)

    async def close(self) -> None:
        """Do nothing, as episodes go on from one stage into the next."""
