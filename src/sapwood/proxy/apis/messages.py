"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from sapwood.chat.openai_message import FunctionCall
from sapwood.proxy.apis.exchange import ApiExchange, Json, new_id
from sapwood.proxy.apis.messages_request import MessagesRequest
from sapwood.proxy.replies import ChatReply, ReplySoFar
from sapwood.proxy.requests import ApiError, parse_body

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


class MessagesExchange(ApiExchange):
    """The content is a list of blocks: any thinking, then the text, then the calls."""

    path = "messages"

    def __init__(self, body: bytes) -> None:
        super().__init__(body)
        request = parse_body(MessagesRequest, body)
        self.chat = request.as_chat()
        # A client that has not asked for thinking takes the first block for the text.
        self._shows_thinking = request.thinking.type != "disabled"
        self._header = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": request.model}
        self._has_begun = False
        self._index = 0  # of the block that is being streamed

    def response(self, reply: ChatReply) -> Json:
        blocks = [_thinking_block(reply.reasoning)] if reply.reasoning and self._shows_thinking else []
        if not reply.has_only_calls:
            blocks.append({"type": "text", "text": reply.content})
        blocks += map(_call_block, reply.calls)
        return self._header | _ending(reply) | {"content": blocks, "usage": _usage(reply)}

    def first_events(self, reply: ReplySoFar) -> Iterator[Json]:
        usage = {"input_tokens": reply.prompt_tokens, "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._header | empty}

    def content_events(self, reply: ReplySoFar) -> Iterator[Json]:
        if unsent := self._take_unsent(reply):
            yield from self._begin(reply, has_text=True)
            yield self._delta("text_delta", text=unsent)

    def last_events(self, reply: ChatReply) -> Iterator[Json]:
        yield from self._begin(reply, has_text=not reply.has_only_calls)
        if not reply.has_only_calls:
            yield from self.content_events(reply)
            yield self._stop_block()
        for call in reply.calls:
            yield self._start_block(_call_block(call) | {"input": {}})
            yield self._delta("input_json_delta", partial_json=call.arguments)
            yield self._stop_block()
        yield {"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    @staticmethod
    def error_body(error: ApiError) -> Json:
        error_type = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": error_type, "message": str(error)}}

    def _begin(self, reply: ReplySoFar, *, has_text: bool) -> Iterator[Json]:
        """Send the thinking and open the text, unless that has been done."""
        if self._has_begun:
            return
        self._has_begun = True
        if reply.reasoning and self._shows_thinking:
            yield self._start_block(_thinking_block(""))
            yield self._delta("thinking_delta", thinking=reply.reasoning)
            yield self._stop_block()
        if has_text:
            yield self._start_block({"type": "text", "text": ""})

    def _start_block(self, block: Json) -> Json:
        return {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: Any) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}

    def _stop_block(self) -> Json:
        event = {"type": "content_block_stop", "index": self._index}
        self._index += 1
        return event


def _thinking_block(reasoning: str) -> Json:
    return {"type": "thinking", "thinking": reasoning, "signature": ""}


def _call_block(call: FunctionCall) -> Json:
    return {
        "type": "tool_use",
        "id": new_id("toolu_"),
        "name": call.name,
        "input": json.loads(call.arguments),
    }


def _ending(reply: ChatReply) -> Json:
    if reply.calls:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    if reply.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {
        "stop_reason": "max_tokens" if reply.finish_reason == "length" else "end_turn",
        "stop_sequence": None,
    }


def _usage(reply: ChatReply) -> dict[str, int]:
    return {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens}
