"""Conversations as OpenAI's messages, in which tool calls are data and not text."""

import json
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls import BadCall, CallFormat, HermesFormat
from sapwood.core.image import data_url
from sapwood.core.message import Message


def openai_messages(messages: Sequence[Message], calls: CallFormat | None = None) -> list[dict[str, Any]]:
    """Replies that `calls` can parse become `tool_calls`, and the results that follow answer them."""
    converted: list[dict[str, Any]] = []
    unanswered: list[str] = []
    pictures: list[dict[str, Any]] = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.speaker, "content": message.text}
        if message.speaker == "tool":
            entry |= {"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
        elif message.speaker == "assistant" and calls and calls.schemas():
            parsed = calls.parse(message.text)
            made = () if isinstance(parsed, BadCall) else parsed
            unanswered = [f"c{len(converted):05d}{index:03d}" for index in range(len(made))]
            if made:
                prose = message.text.partition("<tool_call>")[0] if isinstance(calls, HermesFormat) else ""
                entry["content"] = prose.strip()
                entry["tool_calls"] = [
                    {
                        "id": call_id,
                        "type": "function",
                        "function": {"name": call.name, "arguments": json.dumps(dict(call.arguments))},
                    }
                    for call_id, call in zip(unanswered, made, strict=True)
                ]
        converted.append(entry)
        pictures += [{"type": "image_url", "image_url": {"url": data_url(i.file)}} for i in message.images]
        if pictures and entry["role"] == "user":
            entry["content"], pictures = [*pictures, {"type": "text", "text": message.text}], []
        elif pictures and not unanswered:  # the API takes images from the user alone, and after all results
            converted.append({"role": "user", "content": pictures})
            pictures = []
    return converted


def reply_text(message: Any) -> str:
    """An endpoint's message with its calls in the Hermes format, so that ours is the only judge of them."""
    blocks = [
        f'<tool_call>\n{{"name": {json.dumps(call.function.name)}, '
        f'"arguments": {call.function.arguments or "{}"}}}\n</tool_call>'
        for call in message.tool_calls or ()
    ]
    return "\n".join(filter(None, [message.content, message.refusal, *blocks]))


def reasoning_text(message: Any) -> str:
    """Servers with a reasoning parser give it under one of two names."""
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    return reasoning if isinstance(reasoning, str) else ""
