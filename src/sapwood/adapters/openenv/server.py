"""A client of an OpenEnv server. It speaks the protocol itself, so it shares no package with the server."""

import asyncio
import contextlib
import functools
import json
import time
import urllib.error
import urllib.parse
import urllib.request
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec

from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import InputError, RunError
from sapwood.core.extras import optional

ANSWER_SECONDS = 60.0  # outside an episode
FULL_SECONDS = 45.0  # that a server may be full while none of our episodes is in it
RETRY_SECONDS = 0.1
MAX_MESSAGE_BYTES = 64 << 20
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class StepResult(msgspec.Struct):
    """The server's answer to a reset or a step."""

    observation: dict[str, Any]
    reward: bool | float | None = None
    done: bool = False


class ServerError(RunError):
    """An error that the server reports."""

    def __init__(self, url: str, data: Mapping[str, Any]) -> None:
        super().__init__(f"the OpenEnv server at {url} failed: {data.get('message')!s:.300}", "state")
        self.code = data.get("code")
        self.problems = data.get("errors", [])


@dataclass
class ConnectionLimit:
    """Our sessions at a server that limits their number. Of those that wait, one at a time tries."""

    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    sessions: dict["Session", object] = field(default_factory=dict)  # each with the task that opened it
    last_closed: float = 0.0

    def is_worth_waiting(self, since: float) -> bool:
        """Return whether waiting can help. It cannot if the waiter itself holds all our sessions."""
        if self.sessions:
            return set(self.sessions.values()) != {asyncio.current_task()}
        return time.monotonic() < max(since, self.last_closed) + FULL_SECONDS


# The loop is part of the key, since an asyncio lock belongs to one loop.
@functools.lru_cache(maxsize=64)
def _connection_limit(url: str, loop: asyncio.AbstractEventLoop) -> ConnectionLimit:
    return ConnectionLimit()


class Session:
    """An instance of the environment, which lasts as long as its WebSocket."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._websockets = optional("websockets", "openenv")
        self._socket: Any = None
        self._limit: ConnectionLimit | None = None  # while it is open

    async def open(self, kind: str, data: Mapping[str, Any]) -> StepResult:
        """Send the first request, once the server has room. Many allow only one session at a time."""
        limit = _connection_limit(self._url, asyncio.get_running_loop())
        since = time.monotonic()
        if not limit.queue.locked():  # nobody is waiting
            result = await self._try_to_open(limit, kind, data)
            if result:
                return result
        with deadline_paused():
            await limit.queue.acquire()
        try:
            while not (result := await self._try_to_open(limit, kind, data)):
                if not limit.is_worth_waiting(since):
                    raise RunError(
                        f"the OpenEnv server at {self._url} is full. Raise its max_concurrent_envs, "
                        "or lower rollout.concurrency",
                        "state",
                    )
                with deadline_paused():  # waiting for a place is no slowness of the environment
                    await asyncio.sleep(RETRY_SECONDS)
            return result
        finally:
            limit.queue.release()

    async def ask(self, kind: str, data: Mapping[str, Any]) -> StepResult:
        # A server that turns us away says why before it hangs up.
        with contextlib.suppress(self._websockets.ConnectionClosed):
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await self._socket.recv())
        if answer["type"] == "error":
            raise ServerError(self._url, answer["data"])
        return msgspec.convert(answer["data"], StepResult)

    async def close(self) -> None:
        if self._limit:
            del self._limit.sessions[self]
            self._limit.last_closed = time.monotonic()
            self._limit = None
        if self._socket:
            await self._socket.close()

    async def _try_to_open(
        self, limit: ConnectionLimit, kind: str, data: Mapping[str, Any]
    ) -> StepResult | None:
        """Connect and send the first request. Return None if the server is full."""
        self._socket = await self._websockets.connect(
            # This makes ws of http, and wss of https.
            f"ws{self._url.removeprefix('http')}/ws",
            max_size=MAX_MESSAGE_BYTES,
            ping_interval=None,  # a slow step may block the server, and each call has a deadline
            open_timeout=None,
        )
        try:
            result = await self.ask(kind, data)
        except ServerError as error:
            if error.code != "CAPACITY_REACHED":
                raise
            await self._socket.close()
            return None
        self._limit = limit
        limit.sessions[self] = asyncio.current_task()
        return result


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself."""

    action: Mapping[str, Any]  # a JSON schema
    tools: tuple[Mapping[str, Any], ...]  # in its place, for an MCP environment
    observation_fields: tuple[str, ...]


# An entry lasts only while an environment holds it, since a later run may find another server there.
_info_by_url: weakref.WeakValueDictionary[str, ServerInfo] = weakref.WeakValueDictionary()


def server_info(url: str) -> ServerInfo:
    info = _info_by_url.get(url)
    if info is None:
        info = _info_by_url.setdefault(url, _fetch_info(url))
    return info


async def _list_tools(url: str) -> list[Any]:
    session = Session(url)
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            result = await session.open("step", {"type": "list_tools"})
            return result.observation["tools"]
    finally:
        await session.close()


def _fetch_info(url: str) -> ServerInfo:
    schemas = _fetch_json(url, "schema")
    if not (isinstance(schemas, dict) and {"action", "observation"} <= set(schemas)):
        raise InputError(f"{url} is no OpenEnv server, as it has no /schema. Check env.url.", "state")
    tools = []
    if schemas["action"].get("title") in _MCP_ACTIONS:
        with ThreadPoolExecutor(1) as thread:  # our own thread may have an event loop already
            tools = thread.submit(asyncio.run, _list_tools(url)).result()
    observation_fields = tuple(schemas["observation"].get("properties", ()))
    return ServerInfo(schemas["action"], tuple(tools), observation_fields)


@dataclass(frozen=True)
class ServerSplit:
    """A split of the server's own tasks."""

    name: str
    kind: str  # train, validation or test
    count: int


def server_splits(url: str) -> list[ServerSplit]:
    """Return the splits of the server's tasks, or none if it lists no tasks."""
    env_names = _fetch_json(url, "list_environments") or [""]
    env = urllib.parse.quote(env_names[0])
    splits = []
    for split in _fetch_json(url, f"{env}/splits") or ():
        name = split["name"]
        size = _fetch_json(url, f"{env}/num_tasks", {"split": name})
        splits.append(ServerSplit(name, kind=split.get("type", name), count=size["num_tasks"]))
    return splits


def _fetch_json(url: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
    """Return the server's answer, or None if it has no such route."""
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"{url}/{path}", data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=ANSWER_SECONDS) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (
            HTTPStatus.NOT_FOUND,
            HTTPStatus.NOT_IMPLEMENTED,
        ):
            return None
        cause = "it is not JSON" if isinstance(error, ValueError) else getattr(error, "reason", error)
        raise InputError(
            f"Cannot read {url}/{path}: {cause}. Start the OpenEnv server, or check env.url.", "state"
        ) from None
