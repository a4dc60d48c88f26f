"""OpenAI's Chat Completions API."""

import time
from collections.abc import Iterator
from typing import Any

from sapwood.proxy.apis.exchange import ApiExchange, Json, new_id
from sapwood.proxy.replies import ChatReply, ReplySoFar
from sapwood.proxy.requests import ChatRequest, parse_body


class CompletionsExchange(ApiExchange):
    path = "chat/completions"

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        self.chat = parse_body(ChatRequest, body)
        self._header = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": self.chat.model}

    def response(self, reply: ChatReply) -> Json:
        message = {
            "role": "assistant",
            "content": None if reply.has_only_calls else reply.content,
            **_calls_and_reasoning(reply, indexed=False),
        }
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        return self._header | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def first_events(self, reply: ReplySoFar) -> Iterator[Json]:
        yield self._delta({"role": "assistant", "content": ""})

    def content_events(self, reply: ReplySoFar) -> Iterator[Json]:
        if unsent := self._take_unsent(reply):
            yield self._delta({"content": unsent})

    def last_events(self, reply: ChatReply) -> Iterator[Json | str]:
        yield from self.content_events(reply)
        if rest := _calls_and_reasoning(reply, indexed=True):
            yield self._delta(rest)
        yield self._delta({}, _finish_reason(reply))
        if self.chat.stream_options.include_usage:
            yield self._chunk(choices=[], usage=_usage(reply))
        yield "[DONE]"

    def _delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> Json:
        return self._header | {"object": "chat.completion.chunk"} | fields


def _calls_and_reasoning(reply: ChatReply, *, indexed: bool) -> Json:
    """The fields of a message other than its content. In a stream, each call carries its index."""
    fields: Json = {}
    for index, call in enumerate(reply.calls):
        entry: Json = {"id": new_id("call_"), "type": "function", "function": call.model_dump()}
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
