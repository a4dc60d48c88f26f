"""A reply as a chat completion, whole or in chunks."""

import json
import time
import uuid
from dataclasses import dataclass
from typing import Any

from sapwood.core.sampling import FinishReason
from sapwood.proxy.requests import Called, ChatRequest


@dataclass(frozen=True)
class Reply:
    content: str
    reasoning: str
    calls: tuple[Called, ...]
    finish_reason: FinishReason
    prompt_tokens: int
    tokens: int


class Completion:
    def __init__(self, request: ChatRequest) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._with_usage = request.stream_options.include_usage
        self._sent = ""

    def whole(self, reply: Reply) -> dict[str, Any]:
        content = reply.content or (None if reply.calls else "")
        message = {"role": "assistant", "content": content, **_beside_the_content(reply, indexed=False)}
        choice = {"index": 0, "message": message, "finish_reason": _reason(reply), "logprobs": None}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}

    def opening(self) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def more(self, content: str) -> str:
        """`content` is all of it so far."""
        new, self._sent = content.removeprefix(self._sent), content
        return self._chunk({"content": new}) if new else ""

    def ending(self, reply: Reply) -> str:
        events = [self.more(reply.content)]
        if rest := _beside_the_content(reply, indexed=True):
            events.append(self._chunk(rest))
        events.append(self._chunk({}, _reason(reply)))
        if self._with_usage:
            events.append(self._event(choices=[], usage=_usage(reply)))
        return "".join([*events, "data: [DONE]\n\n"])

    def _chunk(self, delta: dict[str, Any], reason: str | None = None) -> str:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    def _event(self, **fields: Any) -> str:
        return event(self._head | {"object": "chat.completion.chunk"} | fields)


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _beside_the_content(reply: Reply, *, indexed: bool) -> dict[str, Any]:
    calls = [
        {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call.model_dump()}
        | ({"index": index} if indexed else {})
        for index, call in enumerate(reply.calls)
    ]
    return {
        key: value for key, value in [("tool_calls", calls), ("reasoning_content", reply.reasoning)] if value
    }


def _reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else reply.finish_reason


def _usage(reply: Reply) -> dict[str, int]:
    prompt, tokens = reply.prompt_tokens, reply.tokens
    return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}
