"""Loads one environment, and plays an episode for each connection, until its standard input closes."""

import asyncio
import contextlib
import functools
import hmac
import importlib
import importlib.metadata
import importlib.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import BinaryIO

from .relay import EpisodeRelay
from .wire import (
    MAX_LINE_BYTES,
    BeginEpisode,
    EnvFailure,
    GuestEnv,
    GuestReady,
    GuestRequest,
    Json,
    UnsupportedEnv,
    decode,
    describe_error,
    encode,
)

SHUTDOWN_SECONDS = 10.0


def open_env(request: GuestRequest) -> AbstractAsyncContextManager[GuestEnv]:
    """Open the environment by the interface of whichever `verifiers` is installed."""
    if not importlib.util.find_spec("verifiers"):
        raise UnsupportedEnv(
            f"{sys.executable} lacks the package verifiers. Name a Python that has it in env.python, "
            "or in Sapwood's folder run: pip install '.[verifiers]'"
        )
    version = importlib.metadata.version("verifiers")
    is_classic = tuple(map(int, version.split(".")[:2])) < (0, 4)
    names = [request.module] if is_classic else [request.module, f"verifiers.v1.tasksets.{request.module}"]
    if not any(map(importlib.util.find_spec, names)):
        raise UnsupportedEnv(
            f"there is no module {request.module}. Check env.id, or install it for {sys.executable}"
        )
    interface = importlib.import_module(".classic" if is_classic else ".tasksets", __package__)
    return interface.open_env(request)


async def tools_of(env: GuestEnv) -> list[Json]:
    """Return the environment's tools, which are known only once an episode asks for the model."""
    offered: asyncio.Future[list[Json]] = asyncio.Future()

    async def model(messages: list[Json], tools: list[Json]) -> None:
        if not offered.done():
            offered.set_result(tools)

    outcome = await env.play(0, model)  # a reward may well fail on an episode without a reply
    if not offered.done():
        raise UnsupportedEnv(
            outcome.cause if isinstance(outcome, EnvFailure) else "its first task never asks the model"
        )
    return offered.result()


async def serve(request: GuestRequest, to_sapwood: BinaryIO) -> None:
    async def episode(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            begin = decode(await reader.readline())
            # Any program on this machine can reach the port, so a connection has to know the secret.
            if isinstance(begin, BeginEpisode) and hmac.compare_digest(begin.secret, request.secret):
                await EpisodeRelay(reader, writer, tools, env.reads_reasoning).play(env, begin.task)

    async with open_env(request) as env:
        if not env.tasks:
            raise UnsupportedEnv("it has no tasks")
        tools = await tools_of(env)
        server = await asyncio.start_server(episode, "127.0.0.1", limit=MAX_LINE_BYTES, backlog=1024)
        port = server.sockets[0].getsockname()[1]
        to_sapwood.write(encode(GuestReady(port, env.tasks, env.held_out, tools)))
        to_sapwood.flush()
        await asyncio.Future()  # until it is cancelled


def exit_when_closed(from_sapwood: BinaryIO, interrupt: Callable[[], object]) -> None:
    """Exit once the pipe closes, gently at first, so that the environment can end its own servers."""
    from_sapwood.read()
    with contextlib.suppress(RuntimeError):  # the loop is over
        interrupt()
    time.sleep(SHUTDOWN_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def main() -> None:
    # Keep the pipes for ourselves: what the environment prints goes to standard error.
    from_sapwood = os.fdopen(os.dup(0), "rb", buffering=0)
    to_sapwood = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    request = decode(from_sapwood.readline())
    serving = asyncio.create_task(serve(request, to_sapwood))
    interrupt = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, serving.cancel)
    threading.Thread(target=exit_when_closed, args=(from_sapwood, interrupt), daemon=True).start()
    try:
        await serving
    except asyncio.CancelledError:
        pass
    except Exception as error:
        traceback.print_exc()
        to_sapwood.write(encode(EnvFailure(describe_error(error))))
        to_sapwood.flush()


asyncio.run(main())
