"""What the APIs have in common."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from sapwood.proxy.replies import ChatReply, ReplySoFar
from sapwood.proxy.requests import ApiError, ChatRequest

Json = dict[str, Any]


class ApiExchange(ABC):
    """One request of an API and its response, whole or as server-sent events."""

    path: ClassVar[str]
    chat: ChatRequest

    def __init__(self, body: bytes) -> None:
        """Read the request, or raise an `ApiError`."""
        self._sent = ""

    @abstractmethod
    def response(self, reply: ChatReply) -> Json:
        """The response to a request that does not stream."""

    @abstractmethod
    def first_events(self, reply: ReplySoFar) -> Iterator[Json]: ...

    @abstractmethod
    def content_events(self, reply: ReplySoFar) -> Iterator[Json]:
        """The events for the content that has not been sent yet."""

    @abstractmethod
    def last_events(self, reply: ChatReply) -> Iterator[Json | str]:
        """The events that send the rest of the reply and end the stream."""

    def error_event(self, error: ApiError) -> Json:
        return self.error_body(error)

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body

    def encode(self, event: Json | str) -> str:
        """An event as it is sent. Text is sent as it is."""
        if isinstance(event, str):
            return f"data: {event}\n\n"
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    def _take_unsent(self, reply: ReplySoFar) -> str:
        unsent = reply.content.removeprefix(self._sent)
        self._sent = reply.content
        return unsent


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
