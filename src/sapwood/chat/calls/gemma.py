"""Gemma 4's calls, which are like JSON with bare keys, and with a token in the place of quotes."""

import re
from collections.abc import Mapping
from typing import Any

from sapwood.chat.calls.base import BadCall, TaggedFormat
from sapwood.chat.calls.values import as_json
from sapwood.core.env import ToolCall

_QUOTE = '<|"|>'
_CALL = re.compile(r"\s*call:([^\s{]*)\s*(\{.*)", re.DOTALL)
_BARE_KEY = re.compile(r'(?<=[{,])([^{}\[\],:"]+):')
_NONE = re.compile(r"\bNone\b(?=\s*[,\]}])")  # as the earlier templates write null


class Gemma4Format(TaggedFormat):
    """`call:NAME{KEY:VALUE}` between two tokens."""

    example = f"a call: <|tool_call>call:NAME{{NAME:{_QUOTE}...{_QUOTE}}}<tool_call|>"
    opening = "<|tool_call>"
    closing = "<tool_call|>"
    markers = (opening, closing, _QUOTE)
    separator = ""

    def write(self, call: ToolCall) -> str:
        return f"{self.opening}call:{call.name}{_write_value(call.arguments)}{self.closing}"

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        call = _CALL.fullmatch(body)
        if call is None or body.count(_QUOTE) % 2:
            return [self._unreadable()]
        parsed = self._validate_json(call[1], _to_json(call[2]))
        # JSON's own error would point into a text that the model never wrote.
        is_unreadable = isinstance(parsed, BadCall) and parsed.kind == "bad_json"
        return [self._unreadable() if is_unreadable else parsed]


def _write_value(value: Any) -> str:
    if isinstance(value, str):
        return _QUOTE + value + _QUOTE
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)  # as the template sorts them
        return "{" + ",".join(f"{key}:{_write_value(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_write_value, value)) + "]"
    return as_json(value)


def _to_json(arguments: str) -> str:
    pieces = arguments.split(_QUOTE)  # every second piece is a string
    return "".join(as_json(piece) if index % 2 else _quote_keys(piece) for index, piece in enumerate(pieces))


def _quote_keys(syntax: str) -> str:
    return _BARE_KEY.sub(lambda key: as_json(key[1].strip()) + ":", _NONE.sub("null", syntax))
