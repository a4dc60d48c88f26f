"""A reply as a chat template takes it, with reasoning and calls as fields, and its results with their ids."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sapwood.chat.calls.values import as_json
from sapwood.core.env import ToolCall

Entry = dict[str, Any]


def reply_entries(
    reasoning: str,
    prose: Any,
    calls: Sequence[ToolCall] = (),
    results: Sequence[Any] = (),
    *,
    arguments_as_json: bool = False,
) -> list[Entry]:
    """A reply and the results that follow it. Results beyond the number of calls answer the last."""
    reply: Entry = {"role": "assistant", "content": prose}
    if reasoning:  # templates differ in which they read
        reply |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        encode: Callable[[Any], Any] = as_json if arguments_as_json else dict
        functions = [{"name": call.name, "arguments": encode(dict(call.arguments))} for call in calls]
        reply["tool_calls"] = [
            {"id": _call_id(index), "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
    entries = [reply]
    for number, result in enumerate(results):
        entry = {"role": "tool", "content": result}
        if calls:
            index = min(number, len(calls) - 1)
            entry |= {"tool_call_id": _call_id(index), "name": calls[index].name}
        entries.append(entry)
    return entries


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A JSON value with each of its strings changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_texts(change, key): map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(change, item) for item in value]
    return value


def _call_id(index: int) -> str:
    return f"call{index:05d}"  # Mistral's templates insist on nine letters and digits
