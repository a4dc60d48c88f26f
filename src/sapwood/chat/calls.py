"""Tool-call formats. A bad call is normal model output: it gets a kind and a useful observation."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sapwood.core.env import Tool, ToolCall
from sapwood.core.episode import Malformation
from sapwood.core.message import Speaker


@dataclass(frozen=True)
class BadCall:
    kind: Malformation
    observation: str


class CallFormat(Protocol):
    results_speaker: Speaker

    def schemas(self) -> list[dict[str, Any]]:
        """The tools as the chat template takes them, if the template is to show them."""

    def parse(self, text: str) -> tuple[ToolCall, ...] | BadCall: ...

    def write(self, call: ToolCall) -> str: ...


def usage(tool: Tool) -> str:
    return " ".join([tool.name, *(name.upper() for name in tool.parameters)])


class LineFormat:
    """`name first second`, on the first line. The last parameter takes the rest of the line."""

    results_speaker: Speaker = "user"

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}

    def schemas(self) -> list[dict[str, Any]]:
        return []

    def parse(self, text: str) -> tuple[ToolCall, ...] | BadCall:
        line = text.strip().partition("\n")[0].strip()
        tool = self._tools.get(line.split()[0]) if line else None
        if tool is None:
            choices = " or ".join(map(usage, self._tools.values()))
            return BadCall("unknown_tool" if line else "no_call", f"Reply with {choices}.")
        values = line.split(maxsplit=max(1, len(tool.parameters)))[1:]
        if len(values) != len(tool.parameters):
            return BadCall("bad_arguments", f"Reply with {usage(tool)}.")
        return (ToolCall(tool.name, dict(zip(tool.parameters, values, strict=True))),)

    def write(self, call: ToolCall) -> str:
        return " ".join([call.name, *map(str, call.arguments.values())])


class HermesFormat:
    """JSON between <tool_call> tags, as Qwen and Hermes models write it."""

    results_speaker: Speaker = "tool"
    _EXAMPLE = '<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = {tool.name: tool for tool in tools}

    def schemas(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": _schema(tool)} for tool in self._tools.values()]

    def parse(self, text: str) -> tuple[ToolCall, ...] | BadCall:
        calls = []
        for block in re.split("<tool_call>", text)[1:]:
            body, closed, _ = block.partition("</tool_call>")
            call = self._parse_one(body) if closed else BadCall("bad_json", "End the call with </tool_call>.")
            if isinstance(call, BadCall):
                return call
            calls.append(call)
        return tuple(calls) or BadCall("no_call", f"Reply with a call: {self._EXAMPLE}")

    def write(self, call: ToolCall) -> str:
        body = json.dumps({"name": call.name, "arguments": dict(call.arguments)}, ensure_ascii=False)
        return f"<tool_call>\n{body}\n</tool_call>"

    def _parse_one(self, body: str) -> ToolCall | BadCall:
        try:
            call = json.loads(body)
        except (ValueError, RecursionError) as error:
            return BadCall("bad_json", f"The call is not valid JSON: {error}.")
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            return BadCall("missing_name", f"The call has no name. Write {self._EXAMPLE}")
        if name not in self._tools:
            return BadCall("unknown_tool", f"There is no tool {name}. Use {' or '.join(self._tools)}.")
        if not isinstance(arguments := call.get("arguments", {}), dict):
            return BadCall("non_object_arguments", f"The arguments of {name} must be a JSON object.")
        if set(arguments) != set(expected := self._tools[name].parameters):
            return BadCall("bad_arguments", f"{name} takes {', '.join(expected) or 'no arguments'}.")
        as_text = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()
        }
        return ToolCall(name, as_text)


def _schema(tool: Tool) -> dict[str, Any]:
    properties = {name: {"type": "string", "description": text} for name, text in tool.parameters.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def call_format(name: str, tools: Sequence[Tool]) -> CallFormat:
    return HermesFormat(tools) if name == "hermes" else LineFormat(tools)
