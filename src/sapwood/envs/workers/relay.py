"""Within a worker: the way back to the training process, for results, logs and calls of a model."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from typing import Any

from sapwood.chat.models import ChatModel
from sapwood.core.message import Message
from sapwood.envs.workers.messages import HEADER, Logged, ModelQuestion, ModelReply, framed

call_number: ContextVar[int | None] = ContextVar("call_number", default=None)


class Relay:
    """It takes standard input and output for itself. What a user's code prints goes to standard error."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._writing = threading.Lock()
        self._numbers = itertools.count()
        self._questions: dict[int, Future[bytes]] = {}

    def received(self) -> Iterator[Any]:
        """Until the training process closes the pipe, or dies."""
        while len(header := self._input.read(HEADER)) == HEADER:
            size = int.from_bytes(header)
            if len(data := self._input.read(size)) < size:
                return
            yield pickle.loads(data)

    def send(self, message: Any) -> None:
        data = framed(message)
        with self._writing, contextlib.suppress(BrokenPipeError):
            self._output.write(data)
            self._output.flush()

    def ask(self, option: str, *arguments: Any) -> Future[bytes]:
        question = next(self._numbers)
        reply = self._questions[question] = Future()
        self.send(ModelQuestion(call_number.get(), question, option, *arguments))
        return reply

    def answer(self, reply: ModelReply) -> None:
        with contextlib.suppress(InvalidStateError):  # its caller has given up
            self._questions.pop(reply.question).set_result(reply.result)


class RelayedModel(ChatModel):
    """The training process makes the call, so it is loaded, limited and billed in one place."""

    def __init__(self, relay: Relay, option: str) -> None:
        self._relay = relay
        self._option = option

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        asked = self._relay.ask(self._option, tuple(messages), max_tokens, temperature, seed)
        result: str | Exception = pickle.loads(await asyncio.wrap_future(asked))
        if isinstance(result, Exception):
            raise result
        return result

    async def prepare(self) -> None:
        """The training process does."""

    async def close(self) -> None:
        """The training process does."""


class RelayedLog(logging.Handler):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay = relay

    def emit(self, record: logging.LogRecord) -> None:
        self._relay.send(Logged(record.name, record.levelno, self.format(record)))
