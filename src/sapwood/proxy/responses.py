"""A model's reply as a chat completion, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

from sapwood.chat.openai_message import FunctionCall
from sapwood.core.sampling import FinishReason
from sapwood.proxy.requests import ChatRequest


@dataclass(frozen=True)
class ChatReply:
    """A finished reply, taken apart as the API gives it."""

    content: str
    reasoning: str
    calls: tuple[FunctionCall, ...]
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int


# It yields the content so far, any number of times, and then the finished reply.
ReplyStream = AsyncGenerator[str | ChatReply, None]


class CompletionEncoder:
    """Writes the response to one request, and remembers how much of a stream it has sent."""

    def __init__(self, request: ChatRequest) -> None:
        self._header = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._include_usage = request.stream_options.include_usage
        self._sent = ""

    def completion(self, reply: ChatReply) -> dict[str, Any]:
        """The response to a request that does not stream."""
        has_only_calls = bool(reply.calls) and not reply.content
        message = {
            "role": "assistant",
            "content": None if has_only_calls else reply.content,
            **_calls_and_reasoning(reply, indexed=False),
        }
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def first_event(self) -> str:
        return self._delta_event({"role": "assistant", "content": ""})

    def content_event(self, content: str) -> str:
        """The event for what is new in `content`, which is all the content so far. It may be empty."""
        unsent = content.removeprefix(self._sent)
        self._sent = content
        return self._delta_event({"content": unsent}) if unsent else ""

    def last_events(self, reply: ChatReply) -> str:
        """The events that send the rest of the reply and end the stream."""
        events = [self.content_event(reply.content)]
        rest = _calls_and_reasoning(reply, indexed=True)
        if rest:
            events.append(self._delta_event(rest))
        events.append(self._delta_event({}, _finish_reason(reply)))
        if self._include_usage:
            events.append(self._chunk_event(choices=[], usage=_usage(reply)))
        events.append("data: [DONE]\n\n")
        return "".join(events)

    def _delta_event(self, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return self._chunk_event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk_event(self, **fields: Any) -> str:
        return server_sent_event(self._header | {"object": "chat.completion.chunk"} | fields)


def server_sent_event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _calls_and_reasoning(reply: ChatReply, *, indexed: bool) -> dict[str, Any]:
    """The fields of a message other than its content. In a stream, each call carries its index."""
    fields: dict[str, Any] = {}
    for index, call in enumerate(reply.calls):
        entry: dict[str, Any] = {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": call.model_dump(),
        }
        if indexed:
            entry["index"] = index
        fields.setdefault("tool_calls", []).append(entry)
    if reply.reasoning:
        fields["reasoning_content"] = reply.reasoning
    return fields


def _finish_reason(reply: ChatReply) -> str:
    return "tool_calls" if reply.calls else reply.finish_reason


def _usage(reply: ChatReply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
