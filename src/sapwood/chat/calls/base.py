"""What all formats share. A bad call is normal model output: it gets a kind and a useful observation."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sapwood.chat.calls.values import MAX_DEPTH, as_text, as_value, is_too_deep
from sapwood.core.env import Tool, ToolCall
from sapwood.core.episode import Malformation

_NULLS = ("null", "None")  # templates write a value as JSON or as Python


@dataclass(frozen=True)
class BadCall:
    """A reply whose call is malformed, with the observation that tells the model why."""

    kind: Malformation
    observation: str
    call: ToolCall | None = field(default=None, compare=False)  # if it could be read, and fits no tool


class CallFormat(ABC):
    """A way to write tool calls in a reply, and to read them back.

    With `accepts_text`, a reply that attempts no call parses as no calls. Calls of `hidden` tools are read,
    but no text names those tools.
    """

    example = ""  # it completes "Reply with"
    markers: tuple[str, ...] = ()  # the control tokens that calls are written with
    separator = "\n"  # between the calls of a reply
    is_parallel = True  # whether the model's template takes several calls in one reply

    def __init__(
        self, tools: Sequence[Tool], *, accepts_text: bool = False, hidden: Sequence[Tool] = ()
    ) -> None:
        self._shown = tools
        self._tools = {tool.name: tool for tool in (*tools, *hidden)}
        self._accepts_text = accepts_text

    def schemas(self) -> list[dict[str, Any]]:
        """The tools as a chat template or an endpoint takes them, if it is to show them."""
        return [{"type": "function", "function": _function_schema(tool)} for tool in self._shown]

    def parse(self, text: str) -> tuple[ToolCall, ...] | BadCall:
        """All the calls of a reply, or the first that is bad."""
        calls = []
        for call in self._find_calls(text):
            if isinstance(call, BadCall):
                return call
            calls.append(call)
        if calls or self._accepts_text:
            return tuple(calls)
        return BadCall("no_call", f"Reply with {self.example}")

    def read(self, text: str) -> tuple[ToolCall, ...]:
        """The calls of a reply, whether or not they fit a tool. There are none if one cannot be read."""
        found = [call.call if isinstance(call, BadCall) else call for call in self._find_calls(text)]
        calls = tuple(call for call in found if call)
        return calls if len(calls) == len(found) else ()

    def text_before_calls(self, text: str) -> str:
        """The prose of a reply that has calls. In some formats there is none."""
        return ""

    def write_reply(self, prose: str, calls: Sequence[ToolCall]) -> str:
        """A reply as a model would write it. The prose is left out if the format allows none beside calls."""
        return self.separator.join(map(self.write, calls)) or prose

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """The call as a model would write it."""

    @abstractmethod
    def _find_calls(self, text: str) -> list[ToolCall | BadCall]: ...

    def _validate(self, name: object, arguments: object) -> ToolCall | BadCall:
        """Check a decoded call against its tool."""
        if not isinstance(name, str):
            return BadCall("missing_name", f"The call has no name. Reply with {self.example}")
        if is_too_deep(arguments):
            return BadCall("bad_json", f"The arguments are nested more than {MAX_DEPTH} levels deep.")
        tool = self._tools.get(name)
        if tool is None:
            names = " or ".join(shown.name for shown in self._shown)
            call = ToolCall(name, arguments) if isinstance(arguments, dict) else None
            return BadCall("unknown_tool", f"There is no tool {name}. Use {names}.", call)
        if not isinstance(arguments, dict):
            return BadCall("non_object_arguments", f"The arguments of {name} must be a JSON object.")
        required = set(tool.parameters) - set(tool.optional)
        unknown = set() if tool._is_open else set(arguments) - set(tool.parameters)
        if unknown or not required <= set(arguments):
            observation = f"{name} takes {', '.join(tool.parameters) or 'no arguments'}."
            return BadCall("bad_arguments", observation, ToolCall(name, arguments))
        coerced = {}
        for key, value in arguments.items():
            is_left_out = value is None and key in tool.optional
            if not is_left_out:
                coerced[key] = _coerce(value, _json_types(tool, key)) if key in tool.parameters else value
        return ToolCall(name, coerced)

    def _validate_json(self, name: str | None, arguments: str) -> ToolCall | BadCall:
        """Check a call whose arguments are a JSON text."""
        try:
            return self._validate(name or None, json.loads(arguments))
        except (ValueError, RecursionError) as error:
            return invalid_json(error)

    def _validate_texts(
        self, name: str, texts: Mapping[str, str], decode: Callable[[str], Any] = as_value
    ) -> ToolCall | BadCall:
        """Check a call of a format without quotes, in which only the schema tells 7 from "7"."""
        tool = self._tools.get(name, Tool(name))
        arguments: dict[str, Any] = dict(texts)
        for key in texts.keys() & tool.parameters.keys():
            types = _json_types(tool, key)
            if "null" in types and texts[key] in _NULLS:
                arguments[key] = None
            elif "string" not in types:
                arguments[key] = decode(texts[key])
        return self._validate(name, arguments)


class TaggedFormat(CallFormat):
    """A format in which calls stand between two tags, after any prose."""

    opening: str
    closing: str
    after_prose = ""

    def text_before_calls(self, text: str) -> str:
        return text.partition(self.opening)[0].strip()

    def write_reply(self, prose: str, calls: Sequence[ToolCall]) -> str:
        parts = [prose, self._write_calls(calls)] if calls else [prose]
        return self.after_prose.join(filter(None, parts))

    def _write_calls(self, calls: Sequence[ToolCall]) -> str:
        return self.separator.join(map(self.write, calls))

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        calls: list[ToolCall | BadCall] = []
        for block in text.split(self.opening)[1:]:
            body, closing, _ = block.partition(self.closing)
            if closing:
                calls += self._parse_body(body)
            else:
                calls.append(BadCall("bad_json", f"End the call with {self.closing}."))
        return calls

    @abstractmethod
    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        """The calls between one pair of tags."""

    def _unreadable(self) -> BadCall:
        return BadCall("bad_json", f"The call cannot be read. Reply with {self.example}")


def typed(value: Any, tool: Tool, parameter: str) -> Any:
    """A database's cell as an argument of a tool. A cell holds lists as JSON, and booleans as 0 and 1."""
    types = _json_types(tool, parameter)
    if isinstance(value, str) and "string" not in types:
        return as_value(value)
    if "boolean" in types and value in (0, 1):
        return bool(value)
    return _coerce(value, types)


def _json_types(tool: Tool, parameter: str) -> list[Any]:
    schema = tool.schema_of(parameter)
    union = schema.get("anyOf") or schema.get("oneOf")
    options = union if isinstance(union, list) else [schema]
    return [name for option in options for name in _types_of(option)]


def _types_of(schema: Any) -> list[Any]:
    if not isinstance(schema, Mapping):  # `true` is a schema too
        return [None]
    declared = schema.get("type")
    constants = schema.get("enum", [schema.get("const")])
    if declared is None and isinstance(constants, list) and all(isinstance(each, str) for each in constants):
        return ["string"]
    return declared if isinstance(declared, list) else [declared]


def _coerce(value: Any, types: list[Any]) -> Any:
    """Make a value text where nothing else will do, as models often write 7 for "7"."""
    if value is None and "null" in types:
        return None
    takes_only_text = "string" in types and all(name in ("string", "null") for name in types)
    return as_text(value) if takes_only_text else value


def _function_schema(tool: Tool) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {name: tool.schema_of(name) for name in tool.parameters},
        "required": [name for name in tool.parameters if name not in tool.optional],
    }
    schema = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return schema | ({"return": dict(tool._returns)} if tool._returns else {})


def invalid_json(error: Exception) -> BadCall:
    return BadCall("bad_json", f"The call is not valid JSON: {error}.")
