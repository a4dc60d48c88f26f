"""Loads one environment, and plays an episode for each connection, until its standard input closes."""

import asyncio
import contextlib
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

from .relay import Relay
from .wire import MAX_LINE_BYTES, Begin, Fault, Job, Json, Loaded, Ready, Unfit, decoded, described, encoded

LEAVING_SECONDS = 10.0


def opened(job: Job) -> AbstractAsyncContextManager[Loaded]:
    if not importlib.util.find_spec("verifiers"):
        raise Unfit(
            f"{sys.executable} lacks the package verifiers. Name a Python that has it in env.python, "
            "or in Sapwood's folder run: pip install '.[verifiers]'"
        )
    version = importlib.metadata.version("verifiers")
    is_classic = tuple(map(int, version.split(".")[:2])) < (0, 4)
    names = [job.module] if is_classic else [job.module, f"verifiers.v1.tasksets.{job.module}"]
    if not any(map(importlib.util.find_spec, names)):
        raise Unfit(f"there is no module {job.module}. Check env.id, or install it for {sys.executable}")
    return importlib.import_module(".classic" if is_classic else ".tasksets", __package__).opened(job)


async def tools_of(env: Loaded) -> list[Json]:
    """They are known only once an episode asks for the model."""
    offered: asyncio.Future[list[Json]] = asyncio.Future()

    async def model(messages: list[Json], tools: list[Json]) -> None:
        if not offered.done():
            offered.set_result(tools)

    outcome = await env.play(0, model)  # a reward may well fail on an episode without a reply
    if not offered.done():
        raise Unfit(outcome.cause if isinstance(outcome, Fault) else "its first task never asks the model")
    return offered.result()


async def serve(job: Job, answers: BinaryIO) -> None:
    async def episode(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            begin = decoded(await reader.readline())
            if isinstance(begin, Begin) and hmac.compare_digest(begin.secret, job.secret):
                await Relay(reader, writer, tools, env.reads_reasoning).play(env, begin.task)

    async with opened(job) as env:
        if not env.tasks:
            raise Unfit("it has no tasks")
        tools = await tools_of(env)
        server = await asyncio.start_server(episode, "127.0.0.1", limit=MAX_LINE_BYTES, backlog=1024)
        answers.write(encoded(Ready(server.sockets[0].getsockname()[1], env.tasks, env.held_out, tools)))
        answers.flush()
        await asyncio.Future()


def leave_with(orders: BinaryIO, interrupt: Callable[[], object]) -> None:
    """Gently at first, so that the environment can end its own servers and sandboxes."""
    orders.read()
    with contextlib.suppress(RuntimeError):  # the loop is over
        interrupt()
    time.sleep(LEAVING_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def main() -> None:
    # Keep the pipes for ourselves: what the environment prints goes to standard error.
    orders, answers = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    loop, serving = (
        asyncio.get_running_loop(),
        asyncio.create_task(serve(decoded(orders.readline()), answers)),
    )
    watch = (orders, lambda: loop.call_soon_threadsafe(serving.cancel))
    threading.Thread(target=leave_with, args=watch, daemon=True).start()
    try:
        await serving
    except asyncio.CancelledError:
        pass
    except Exception as error:
        traceback.print_exc()
        answers.write(encoded(Fault(described(error))))
        answers.flush()


asyncio.run(main())
