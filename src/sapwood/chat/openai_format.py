"""Conversations as OpenAI's messages, in which tool calls are data and not text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.chat.calls import BadCall, CallFormat
from sapwood.core.env import ToolCall
from sapwood.core.image import Image, data_url
from sapwood.core.message import Message

_REASONING_FIELDS = ("reasoning_content", "reasoning_details")  # DeepSeek's and OpenRouter's
_SIGNATURE_FIELD = "extra_content"  # Gemini's, in each call


@dataclass(frozen=True)
class EndpointReply(Message):
    """A past reply of an endpoint, with its `fields_to_return`."""

    to_return: Mapping[str, Any] = field(default_factory=dict, hash=False)


def openai_messages(
    messages: Sequence[Message], call_format: CallFormat | None = None
) -> list[dict[str, Any]]:
    """Convert messages. The calls in a reply become `tool_calls`, and the results that follow answer them."""
    converted: list[dict[str, Any]] = []
    unanswered_ids: list[str] = []
    pending_images: list[dict[str, Any]] = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.speaker, "content": message.text}
        if message.speaker == "tool":
            if unanswered_ids:
                entry["tool_call_id"] = unanswered_ids.pop(0)
            else:  # the API has no place for the result of a call that could not be parsed
                entry["role"] = "user"
        elif message.speaker == "assistant" and call_format and call_format.schemas():
            parsed = call_format.parse(message.text)
            calls = () if isinstance(parsed, BadCall) else parsed
            unanswered_ids = [f"c{len(converted):05d}{index:03d}" for index in range(len(calls))]
            if calls:
                entry["content"] = call_format.text_before_calls(message.text)
                entry["tool_calls"] = list(map(_tool_call, unanswered_ids, calls))
                if isinstance(message, EndpointReply):
                    _add_returned(entry, message.to_return)
        converted.append(entry)

        # The API takes images only from the user, and only after all the results of a reply.
        pending_images += map(_image_part, message.images)
        if pending_images and entry["role"] == "user":
            entry["content"] = [*pending_images, {"type": "text", "text": message.text}]
            pending_images = []
        elif pending_images and not unanswered_ids:
            converted.append({"role": "user", "content": pending_images})
            pending_images = []
    return converted


def reply_text(message: Any) -> str:
    """An endpoint's message as text, with its calls in the Hermes format for the harness to check."""
    blocks = []
    for call in message.tool_calls or ():
        # The arguments are not decoded, so that bad JSON stays the model's own mistake.
        name = json.dumps(call.function.name)
        arguments = call.function.arguments or "{}"
        blocks.append(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>')
    return "\n".join(filter(None, [_text_of(message.content), message.refusal, *blocks]))


def reasoning_text(message: Any) -> str:
    """The reasoning of an endpoint's message, which servers give under one of two names, or as parts."""
    if isinstance(message.content, list):  # as Mistral's is
        return "".join(_text_of(part.get("thinking")) for part in message.content)
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    return reasoning if isinstance(reasoning, str) else ""


def fields_to_return(message: Any) -> dict[str, Any]:
    """A reply's reasoning and its calls' signatures. Some servers refuse the calls' results without them."""
    if not message.tool_calls:
        return {}
    calls = [_given(call, [_SIGNATURE_FIELD]) for call in message.tool_calls]
    return _given(message, _REASONING_FIELDS) | ({"tool_calls": calls} if any(calls) else {})


def _given(record: Any, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(record, name, None)) is not None}


def _add_returned(entry: dict[str, Any], to_return: Mapping[str, Any]) -> None:
    entry |= {name: to_return[name] for name in _REASONING_FIELDS if name in to_return}
    for call, signature in zip(entry["tool_calls"], to_return.get("tool_calls", ()), strict=False):
        call.update(signature)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _tool_call(call_id: str, call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(dict(call.arguments))}
    return {"id": call_id, "type": "function", "function": function}


def _image_part(image: Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": data_url(image.file)}}
