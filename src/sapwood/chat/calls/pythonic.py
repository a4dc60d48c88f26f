"""Calls in Python's syntax, with keyword arguments. They are parsed, and never run."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls.base import BadCall, TaggedFormat
from sapwood.chat.calls.values import UNPARSABLE, as_json, literal_value, parse_expression
from sapwood.core.env import ToolCall

# A tool may be `get-user` and a parameter `from`, which Python refuses. So it gets only the values to parse.
_NAME = re.compile(r"[\s,]*([\w.\-]+)\(")
_KEY = re.compile(r"\s*([\w.\-]+)\s*=")
_END = re.compile(r"\s*\)")
_STRING_OR_PUNCTUATION = re.compile(
    r"""'''(?:[^\\]|\\.)*?'''|\"\"\"(?:[^\\]|\\.)*?\"\"\"|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[][(){},'"]""",
    re.DOTALL,
)


class _PythonicFormat(TaggedFormat):
    """All the calls of a reply between one pair of tags."""

    brackets = ("", "")

    def write(self, call: ToolCall) -> str:
        return self._write_calls([call])

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        left, right = self.brackets
        return self.opening + left + self.separator.join(map(self._write_call, calls)) + right + self.closing

    def _write_call(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{name}={self._write_value(value)}" for name, value in call.arguments.items())
        return f"{call.name}({arguments})"

    @abstractmethod
    def _write_value(self, value: Any) -> str: ...

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        text = body.strip().removeprefix("[").removesuffix("]").rstrip(", \n")
        calls = []
        position = 0
        try:
            while name := _NAME.match(text, position):
                arguments, position = _read_arguments(text, name.end())
                calls.append(self._validate(name[1], arguments))
        except UNPARSABLE:
            return [self._unreadable()]
        return calls if calls and position == len(text) else [self._unreadable()]


class Olmo3Format(_PythonicFormat):
    """A call on each line, with values in JSON, as OLMo 3 writes it."""

    example = 'a call: <function_calls>NAME(NAME="...")</function_calls>'
    opening = "<function_calls>"
    closing = "</function_calls>"
    markers = (opening, closing)

    def _write_value(self, value: Any) -> str:
        return as_json(value)


class Lfm2Format(_PythonicFormat):
    """A list of calls, as LFM2 and LFM2.5 write it."""

    example = "a call: <|tool_call_start|>[NAME(NAME='...')]<|tool_call_end|>"
    opening = "<|tool_call_start|>"
    closing = "<|tool_call_end|>"
    markers = (opening, closing)
    brackets = ("[", "]")
    separator = ", "

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str):
            escapes = {"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r"}
            return "'" + value.translate(str.maketrans(escapes)) + "'"
        return as_json(value) if isinstance(value, dict | list) else repr(value)


def _read_arguments(text: str, position: int) -> tuple[dict[str, Any], int]:
    """The arguments that begin at `position`, and where their call ends. Raises one of `UNPARSABLE`."""
    arguments = {}
    while key := _KEY.match(text, position):
        position = _end_of_value(text, key.end())
        literal = _STRING_OR_PUNCTUATION.sub(_escape_line_breaks, text[key.end() : position])
        arguments[key[1]] = literal_value(parse_expression(literal))
        if text[position] == ",":
            position += 1
    end = _END.match(text, position)
    if end is None:
        raise ValueError("an argument has no name")
    return arguments, end.end()


def _escape_line_breaks(string: re.Match[str]) -> str:
    """Some templates of LFM2.5 leave them bare in a string, where Python refuses them."""
    return string[0].replace("\n", "\\n")


def _end_of_value(text: str, start: int) -> int:
    """Where the next comma or closing bracket is that belongs to no string, list or object."""
    depth = 0
    for match in _STRING_OR_PUNCTUATION.finditer(text, start):
        token = match[0]
        if token in ("'", '"'):
            break
        if depth == 0 and token in (",", ")"):
            return match.start()
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
    raise ValueError("a string or a bracket is not closed")
