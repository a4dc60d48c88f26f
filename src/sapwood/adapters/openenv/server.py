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
from typing import Any

import msgspec

from sapwood.core.deadlines import deadline_paused
from sapwood.core.errors import InputError, RunError
from sapwood.core.extras import optional

ANSWER_SECONDS = 60.0  # outside an episode
FULL_SECONDS = 45.0  # that a server may be full while none of our episodes is in it
MAX_MESSAGE_BYTES = 64 << 20
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class Result(msgspec.Struct):
    observation: dict[str, Any]
    reward: bool | float | None = None
    done: bool = False


class Refusal(RunError):
    """An error that the server reports."""

    def __init__(self, url: str, data: Mapping[str, Any]) -> None:
        super().__init__(f"the OpenEnv server at {url} failed: {data.get('message')!s:.300}", "state")
        self.code, self.problems = data.get("code"), data.get("errors", [])


@dataclass
class _Door:
    """Our episodes at one server. Of those that wait for room, one at a time asks."""

    line: asyncio.Lock = field(default_factory=asyncio.Lock)
    inside: dict["Session", object] = field(default_factory=dict)  # each with the task that opened it
    last_left: float = 0.0

    def may_open(self, since: float) -> bool:
        """Whether waiting can help. It cannot if the waiter holds the places itself."""
        if self.inside:
            return set(self.inside.values()) != {asyncio.current_task()}
        return time.monotonic() < max(since, self.last_left) + FULL_SECONDS


@functools.lru_cache(maxsize=64)
def _door(url: str, loop: asyncio.AbstractEventLoop) -> _Door:
    return _Door()


class Session:
    """An instance of the environment, which lasts as long as its WebSocket."""

    def __init__(self, url: str) -> None:
        self._url, self._package = url, optional("websockets", "openenv")
        self._socket: Any = None
        self._entered: _Door | None = None

    async def open(self, kind: str, data: Mapping[str, Any]) -> Result:
        """Send the first request, once the server has room. Many allow only one session at a time."""
        door, since = _door(self._url, asyncio.get_running_loop()), time.monotonic()
        if not door.line.locked() and (result := await self._enter(door, kind, data)):
            return result
        with deadline_paused():
            await door.line.acquire()
        try:
            while not (result := await self._enter(door, kind, data)):
                if not door.may_open(since):
                    raise RunError(
                        f"the OpenEnv server at {self._url} is full. Raise its max_concurrent_envs, "
                        "or lower rollout.concurrency",
                        "state",
                    )
                with deadline_paused():
                    await asyncio.sleep(0.1)
            return result
        finally:
            door.line.release()

    async def ask(self, kind: str, data: Mapping[str, Any]) -> Result:
        # A server that turns us away says why before it hangs up.
        with contextlib.suppress(self._package.ConnectionClosed):
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await self._socket.recv())
        if answer["type"] == "error":
            raise Refusal(self._url, answer["data"])
        return msgspec.convert(answer["data"], Result)

    async def close(self) -> None:
        if door := self._entered:
            del door.inside[self]
            self._entered, door.last_left = None, time.monotonic()
        if self._socket:
            await self._socket.close()

    async def _enter(self, door: _Door, kind: str, data: Mapping[str, Any]) -> Result | None:
        """None if the server is full."""
        self._socket = await self._package.connect(
            f"ws{self._url.removeprefix('http')}/ws",
            max_size=MAX_MESSAGE_BYTES,
            ping_interval=None,  # a slow step may block the server, and each call has a deadline
            open_timeout=None,
        )
        try:
            result = await self.ask(kind, data)
        except Refusal as refusal:
            if refusal.code != "CAPACITY_REACHED":
                raise
            await self._socket.close()
            return None
        self._entered, door.inside[self] = door, asyncio.current_task()
        return result


@dataclass(frozen=True)
class Offer:
    """What a server says of itself."""

    action: Mapping[str, Any]  # a JSON schema
    tools: tuple[Mapping[str, Any], ...]  # in its place, for an MCP environment
    observed: tuple[str, ...]


# For as long as an environment holds one: a later run may find another server at that address.
_offers: weakref.WeakValueDictionary[str, Offer] = weakref.WeakValueDictionary()


def offer_of(url: str) -> Offer:
    return _offers.get(url) or _offers.setdefault(url, _ask_for_offer(url))


def _ask_for_offer(url: str) -> Offer:
    async def listed() -> list[Any]:
        session = Session(url)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return (await session.open("step", {"type": "list_tools"})).observation["tools"]
        finally:
            await session.close()

    schemas = _fetched(url, "schema")
    if not (isinstance(schemas, dict) and {"action", "observation"} <= set(schemas)):
        raise InputError(f"{url} is no OpenEnv server, as it has no /schema. Check env.url.", "state")
    tools = []
    if schemas["action"].get("title") in _MCP_ACTIONS:
        with ThreadPoolExecutor(1) as thread:  # ours may have an event loop already
            tools = thread.submit(asyncio.run, listed()).result()
    return Offer(schemas["action"], tuple(tools), tuple(schemas["observation"].get("properties", ())))


@dataclass(frozen=True)
class Shelf:
    """A split of the server's own tasks."""

    name: str
    kind: str  # train, validation or test
    count: int


def shelves_of(url: str) -> list[Shelf]:
    """Empty if the server lists no tasks."""
    env = urllib.parse.quote((_fetched(url, "list_environments") or [""])[0])
    return [
        Shelf(
            split["name"],
            split.get("type", split["name"]),
            _fetched(url, f"{env}/num_tasks", {"split": split["name"]})["num_tasks"],
        )
        for split in _fetched(url, f"{env}/splits") or ()
    ]


def _fetched(url: str, path: str, body: Mapping[str, Any] | None = None) -> Any:
    """None if the server has no such route."""
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"{url}/{path}", data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=ANSWER_SECONDS) as response:
            return json.load(response)
    except (OSError, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in (404, 501):
            return None
        cause = "it is not JSON" if isinstance(error, ValueError) else getattr(error, "reason", error)
        raise InputError(
            f"Cannot read {url}/{path}: {cause}. Start the OpenEnv server, or check env.url.", "state"
        ) from None
