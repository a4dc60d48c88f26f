"""Mistral's calls, which follow one token and have no closing tag."""

import json
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls.base import BadCall, CallFormat, invalid_json
from sapwood.chat.calls.values import as_json
from sapwood.core.env import ToolCall

_CALLS = "[TOOL_CALLS]"


class MistralFormat(CallFormat):
    """A name and JSON for each call, as Mistral Small 3.2 and later models write it."""

    example = "a call: [TOOL_CALLS]NAME[ARGS]{...}"
    markers = (_CALLS, "[ARGS]", "[CALL_ID]")
    separator = ""

    def write(self, call: ToolCall) -> str:
        return f"{_CALLS}{call.name}[ARGS]{as_json(dict(call.arguments))}"

    def write_reply(self, prose: str, calls: Sequence[ToolCall]) -> str:
        return prose + super().write_reply("", calls)

    def text_before_calls(self, text: str) -> str:
        return text.partition(_CALLS)[0].strip()

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        return [self._parse_call(block) for block in text.split(_CALLS)[1:]]

    def _parse_call(self, block: str) -> ToolCall | BadCall:
        head, found, arguments = block.partition("[ARGS]")
        if not found:
            return BadCall("bad_json", f"The call has no [ARGS]. Reply with {self.example}")
        name, _, _ = head.partition("[CALL_ID]")
        return self._validate_json(name.strip(), arguments)


class MistralListFormat(MistralFormat):
    """One JSON list of all calls, as Mistral 7B v0.3 and Mistral Nemo write it."""

    example = 'a call: [TOOL_CALLS][{"name": ..., "arguments": {...}}]'

    def write(self, call: ToolCall) -> str:
        return self.write_reply("", [call])

    def write_reply(self, prose: str, calls: Sequence[ToolCall]) -> str:
        entries = [{"name": call.name, "arguments": dict(call.arguments)} for call in calls]
        return _CALLS + as_json(entries) if calls else prose

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        calls: list[ToolCall | BadCall] = []
        for block in text.split(_CALLS)[1:]:
            try:
                entries = json.loads(block)
            except (ValueError, RecursionError) as error:
                return [invalid_json(error)]
            calls += map(self._parse_entry, entries if isinstance(entries, list) else [entries])
        return calls

    def _parse_entry(self, entry: Any) -> ToolCall | BadCall:
        fields = entry if isinstance(entry, dict) else {}
        return self._validate(fields.get("name"), fields.get("arguments", {}))
