"""A client of one MCP server, which may be opened, used and closed from different tasks."""

import asyncio
import contextlib
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any

from sapwood.core.env import Tool
from sapwood.core.errors import InputError, RunError
from sapwood.core.extras import optional
from sapwood.envs.tools import tool_from_schema

LISTING_SECONDS = 60.0
MAX_TOOLS = 1000


@dataclass(frozen=True)
class McpServer:
    """How to reach a server: a command that starts it, or its URL."""

    command: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # the names of our environment variables that the command gets
    url: str | None = None

    def __str__(self) -> str:
        return self.url or self.command[0]


class Connection:
    """A session with a server, held open by a task of its own."""

    def __init__(self, server: McpServer) -> None:
        self._server = server
        self._closing = asyncio.Event()
        self._holder: asyncio.Task[None] | None = None

    async def open(self) -> Any:
        """Return the package's `Client`, or raise `RunError` with the server's last line of errors."""
        ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(ready))
        return await ready

    async def close(self) -> None:
        self._closing.set()
        if self._holder:
            await asyncio.wait([self._holder])

    async def _hold(self, ready: asyncio.Future[Any]) -> None:
        """Open the client and later close it, which the package requires of one and the same task."""
        holder = asyncio.current_task()

        # If `open` is cancelled or times out, a server that never answers must not keep this task alive.
        def cancel_if_abandoned(_: object) -> None:
            if ready.cancelled() and holder:
                holder.cancel()

        ready.add_done_callback(cancel_if_abandoned)
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            try:
                async with self._client(stderr) as client:
                    ready.set_result(client)
                    await self._closing.wait()
            except Exception as error:
                stderr.seek(0)
                cause = stderr.read().strip().rpartition("\n")[2] or _innermost(error)
                with contextlib.suppress(asyncio.InvalidStateError):  # a call has reported it
                    ready.set_exception(
                        RunError(f"the MCP server {self._server} failed: {cause[:300]}", "state")
                    )

    def _client(self, stderr: IO[str]) -> Any:
        mcp = optional("mcp", "mcp")
        server = self._server
        if server.url:
            return mcp.Client(server.url)
        variables = {name: os.environ[name] for name in server.variables}
        program = mcp.StdioServerParameters(command=server.command[0], args=server.command[1:], env=variables)
        return mcp.Client(mcp.stdio_client(program, errlog=stderr))


@functools.cache
def tools_of(server: McpServer) -> tuple[Tool, ...]:
    """Ask a server for its tools, once in each process."""
    optional("mcp", "mcp")
    fix = "Check env.url." if server.url else "Check env.command."
    with ThreadPoolExecutor(1) as thread:  # our own thread may have an event loop already
        try:
            descriptions = thread.submit(asyncio.run, _list_tools(server)).result()
        except Exception as error:
            cause = (
                f"{server} was silent for {LISTING_SECONDS:g} s" if isinstance(error, TimeoutError) else error
            )
            raise InputError(f"Cannot list the tools: {str(cause).rstrip('.')}. {fix}", "state") from None
    if not 0 < len(descriptions) <= MAX_TOOLS:
        raise InputError(f"{server} must have from 1 to {MAX_TOOLS} tools. {fix}", "state")
    return tuple(_tool(description, is_shared=bool(server.url)) for description in descriptions)


async def _list_tools(server: McpServer) -> list[Any]:
    connection = Connection(server)
    try:
        async with asyncio.timeout(LISTING_SECONDS):
            client = await connection.open()
            page = await client.list_tools()
            tools = list(page.tools)
            while page.next_cursor and len(tools) <= MAX_TOOLS:
                page = await client.list_tools(cursor=page.next_cursor)
                tools += page.tools
            return tools
    finally:
        await connection.close()


def _tool(description: Any, *, is_shared: bool) -> Tool:
    """Convert a server's tool. It is irreversible if it may write to something that outlasts the episode."""
    tool = tool_from_schema(description.name, description.description, description.input_schema)
    hints = description.annotations
    reaches_outside = is_shared or bool(hints and hints.open_world_hint)
    is_read_only = bool(hints and hints.read_only_hint)
    return replace(tool, irreversible=reaches_outside and not is_read_only)


def _innermost(error: BaseException) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return str(error) or repr(error)
