"""An HTTP server on the running event loop."""

import asyncio
import socket
from typing import Any

import uvicorn

from sapwood.core.addresses import BACKLOG, url_of

KEEP_ALIVE_SECONDS = 75  # longer than a client's, so that the server never closes a connection that is in use
GRACE_SECONDS = 1


class Listener:
    """Serves an ASGI application on a bound socket, from when it is made until it is closed."""

    def __init__(self, app: Any, bound: socket.socket) -> None:
        self.url = url_of(bound)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="critical",
            access_log=False,
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._serve(bound))

    def clients(self) -> list[tuple[str, int] | None]:
        """The address and port of each open connection, or None until its protocol is settled."""
        connections = self._server.server_state.connections
        return [getattr(connection, "client", None) for connection in connections]

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([self._serving])

    async def _serve(self, bound: socket.socket) -> None:
        try:
            await self._server.serve([bound])
        except asyncio.CancelledError:
            if self._server.started:
                await self._server.shutdown([bound])
            raise
