"""Within a worker: the channel to the training process, for results, logs and calls of a model."""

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
from sapwood.envs.workers.messages import HEADER_BYTES, CallModel, LogMessage, ModelReply, frame_message

call_number: ContextVar[int | None] = ContextVar("call_number", default=None)

_STDIN = 0
_STDOUT = 1
_STDERR = 2


class ParentChannel:
    """Sends and receives messages on what were the process's standard input and output."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(_STDIN), "rb")
        self._output = os.fdopen(os.dup(_STDOUT), "wb")
        # The user's code now reads nothing, and what it prints goes to standard error.
        os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
        os.dup2(_STDERR, _STDOUT)
        self._write_lock = threading.Lock()
        self._request_ids = itertools.count()
        self._model_replies: dict[int, Future[bytes]] = {}

    def received(self) -> Iterator[Any]:
        """Each message, until the training process closes the pipe or dies."""
        while len(header := self._input.read(HEADER_BYTES)) == HEADER_BYTES:
            size = int.from_bytes(header)
            data = self._input.read(size)
            if len(data) < size:
                return
            yield pickle.loads(data)

    def send(self, message: Any) -> None:
        data = frame_message(message)
        with self._write_lock, contextlib.suppress(BrokenPipeError):
            self._output.write(data)
            self._output.flush()

    def request_model(self, option: str, *arguments: Any) -> Future[bytes]:
        """Have the training process call `reply` of the model in that option."""
        request_id = next(self._request_ids)
        reply: Future[bytes] = Future()
        self._model_replies[request_id] = reply
        self.send(CallModel(call_number.get(), request_id, option, *arguments))
        return reply

    def deliver(self, reply: ModelReply) -> None:
        with contextlib.suppress(InvalidStateError):  # its caller has given up
            self._model_replies.pop(reply.request_id).set_result(reply.result)


class RelayedModel(ChatModel):
    """A model that the training process calls for us, so it is loaded, limited and billed in one place."""

    def __init__(self, channel: ParentChannel, option: str) -> None:
        self._channel = channel
        self._option = option

    async def reply(self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int) -> str:
        pending = self._channel.request_model(self._option, tuple(messages), max_tokens, temperature, seed)
        result: str | Exception = pickle.loads(await asyncio.wrap_future(pending))
        if isinstance(result, Exception):
            raise result
        return result

    async def prepare(self) -> None:
        """The training process prepares the model."""

    async def close(self) -> None:
        """The training process closes the model."""


class RelayedLog(logging.Handler):
    """Sends each record to the training process."""

    def __init__(self, channel: ParentChannel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        self._channel.send(LogMessage(record.name, record.levelno, self.format(record)))
