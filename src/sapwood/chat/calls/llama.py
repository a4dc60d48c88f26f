"""Llama's calls."""

import json

from sapwood.chat.calls.base import BadCall, CallFormat, invalid_json
from sapwood.chat.calls.values import as_text
from sapwood.core.env import ToolCall


class LlamaFormat(CallFormat):
    """A reply that is nothing but JSON objects, as Llama 3.1 and later write it."""

    example = 'a call: {"name": ..., "parameters": {...}}'
    is_parallel = False

    def write(self, call: ToolCall) -> str:
        return as_text({"name": call.name, "parameters": dict(call.arguments)})

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        calls = []
        rest = text.strip().removeprefix("<|python_tag|>").lstrip()
        while rest.startswith("{"):
            try:
                call, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError) as error:
                return [invalid_json(error)]
            arguments = call.get("parameters", call.get("arguments", {}))
            calls.append(self._validate(call.get("name"), arguments))
            rest = rest[end:].lstrip(" \n;,")
        return calls
