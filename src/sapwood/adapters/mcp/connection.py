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
class Server:
    command: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # of ours, that the command gets
    url: str | None = None

    def __str__(self) -> str:
        return self.url or self.command[0]


class Connection:
    def __init__(self, server: Server) -> None:
        self._server, self._closing = server, asyncio.Event()
        self._holder: asyncio.Task[None] | None = None

    async def open(self) -> Any:
        """The package's `Client`. Raises `RunError` with the server's last words."""
        ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(ready))
        return await ready

    async def close(self) -> None:
        self._closing.set()
        if self._holder:
            await asyncio.wait([self._holder])

    async def _hold(self, ready: asyncio.Future[Any]) -> None:
        """The client must end in the task that began it."""
        holder = asyncio.current_task()
        ready.add_done_callback(lambda _: ready.cancelled() and holder and holder.cancel())
        with tempfile.TemporaryFile("w+", errors="replace") as said:
            try:
                async with self._client(said) as client:
                    ready.set_result(client)
                    await self._closing.wait()
            except Exception as error:
                said.seek(0)
                cause = said.read().strip().rpartition("\n")[2] or _innermost(error)
                with contextlib.suppress(asyncio.InvalidStateError):  # a call has reported it
                    ready.set_exception(
                        RunError(f"the MCP server {self._server} failed: {cause[:300]}", "state")
                    )

    def _client(self, said: IO[str]) -> Any:
        mcp, server = optional("mcp", "mcp"), self._server
        if server.url:
            return mcp.Client(server.url)
        variables = {name: os.environ[name] for name in server.variables}
        program = mcp.StdioServerParameters(command=server.command[0], args=server.command[1:], env=variables)
        return mcp.Client(mcp.stdio_client(program, errlog=said))


@functools.cache
def tools_of(server: Server) -> tuple[Tool, ...]:
    async def listed() -> list[Any]:
        connection = Connection(server)
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                page = await (client := await connection.open()).list_tools()
                tools = list(page.tools)
                while page.next_cursor and len(tools) <= MAX_TOOLS:
                    tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
                return tools
        finally:
            await connection.close()

    optional("mcp", "mcp")
    mend = f"Check env.{'url' if server.url else 'command'}."
    with ThreadPoolExecutor(1) as thread:  # ours may have an event loop already
        try:
            described = thread.submit(asyncio.run, listed()).result()
        except Exception as error:
            cause = (
                f"{server} was silent for {LISTING_SECONDS:g} s" if isinstance(error, TimeoutError) else error
            )
            raise InputError(f"Cannot list the tools: {str(cause).rstrip('.')}. {mend}", "state") from None
    if not 0 < len(described) <= MAX_TOOLS:
        raise InputError(f"{server} must have from 1 to {MAX_TOOLS} tools. {mend}", "state")
    return tuple(_tool(one, is_shared=bool(server.url)) for one in described)


def _tool(described: Any, *, is_shared: bool) -> Tool:
    tool, hints = (
        tool_from_schema(described.name, described.description, described.input_schema),
        described.annotations,
    )
    reaches_out = is_shared or bool(hints and hints.open_world_hint)
    return replace(tool, irreversible=reaches_out and not (hints and hints.read_only_hint))


def _innermost(error: BaseException) -> str:
    return _innermost(error.exceptions[0]) if isinstance(error, ExceptionGroup) else str(error) or repr(error)
