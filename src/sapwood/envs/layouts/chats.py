"""Converts chats, in the forms that files give them, to messages with a role and a content."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.envs.files.columns import decoded

Chat = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function_response", "tool_response"], "tool"),
}
_CHATML_TURN = re.compile(r"\s*<\|im_start\|>(system|user|assistant)\n(.*?)(<\|im_end\|>|\Z)", re.S)


def as_message(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a message to OpenAI's keys and roles."""
    # ShareGPT has `from` and `value` for `role` and `content`, and its own names for the speakers.
    speaker = entry.get("role") or entry.get("from")
    message = {name: value for name, value in entry.items() if name not in ("from", "value")}
    message["role"] = _ROLES.get(str(speaker).strip().lower(), speaker)
    if message.get("content") is None and "value" in entry:
        message["content"] = entry["value"]
    return message


def as_chat(value: Any) -> Chat | None:
    """A copy of the messages in a cell, or None if it holds something else."""
    entries = decoded(value)
    if not (entries and isinstance(entries, list)):
        return None
    if not all(isinstance(entry, Mapping) and entry.keys() & {"role", "from"} for entry in entries):
        return None
    return list(map(as_message, entries))


def unrendered(text: str) -> Chat | None:
    """The messages of a text that is a whole ChatML conversation, without the start of the reply."""
    chat: Chat = []
    position = 0
    while turn := _CHATML_TURN.match(text, position):
        role, content, is_closed = turn.groups()
        if "<|im_start|>" in content:
            return None
        if is_closed or role != "assistant":
            chat.append({"role": role, "content": content.strip()})
        position = turn.end()
    has_a_question = any(message["role"] == "user" for message in chat)
    return chat if has_a_question and not text[position:].strip() else None
