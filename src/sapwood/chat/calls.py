"""Tool-call formats. A bad call is normal model output: it gets a kind and a useful observation."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.core.env import Move, Tool, ToolCall
from sapwood.core.episode import Malformation


@dataclass(frozen=True)
class BadCall:
    kind: Malformation
    observation: str


Parsed = tuple[ToolCall, ...] | BadCall


class CallFormat(ABC):
    """With `accepts_text`, a reply that attempts no call parses as no calls."""

    example = ""

    def __init__(
        self, tools: Sequence[Tool], *, accepts_text: bool = False, hidden: Sequence[Tool] = ()
    ) -> None:
        """Calls of `hidden` tools are read, and no text names them."""
        self._shown = tools
        self._tools = {tool.name: tool for tool in (*tools, *hidden)}
        self._accepts_text = accepts_text

    def schemas(self) -> list[dict[str, Any]]:
        """The tools as a chat template or an endpoint takes them, if it is to show them."""
        return [{"type": "function", "function": _schema(tool)} for tool in self._shown]

    def parse(self, text: str) -> Parsed:
        calls = self._find(text)
        if bad := next((call for call in calls if isinstance(call, BadCall)), None):
            return bad
        if calls or self._accepts_text:
            return tuple(call for call in calls if isinstance(call, ToolCall))
        return BadCall("no_call", f"Reply with {self.example}")

    def text_before_calls(self, text: str) -> str:
        """The prose of a reply that has calls. In most formats there is none."""
        return ""

    @abstractmethod
    def write(self, call: ToolCall) -> str: ...

    @abstractmethod
    def _find(self, text: str) -> list[ToolCall | BadCall]: ...

    def _checked(self, name: object, arguments: object) -> ToolCall | BadCall:
        if not isinstance(name, str):
            return BadCall("missing_name", f"The call has no name. Reply with {self.example}")
        if (tool := self._tools.get(name)) is None:
            names = " or ".join(tool.name for tool in self._shown)
            return BadCall("unknown_tool", f"There is no tool {name}. Use {names}.")
        if not isinstance(arguments, dict):
            return BadCall("non_object_arguments", f"The arguments of {name} must be a JSON object.")
        if not set(tool.parameters) - set(tool.optional) <= set(arguments) <= set(tool.parameters):
            return BadCall("bad_arguments", f"{name} takes {', '.join(tool.parameters) or 'no arguments'}.")
        given = {
            key: value for key, value in arguments.items() if value is not None or key not in tool.optional
        }
        return ToolCall(name, {key: _fitted(value, _types(tool, key)) for key, value in given.items()})

    def _from_texts(self, name: str, texts: Mapping[str, str]) -> ToolCall | BadCall:
        """For formats without quotes, where only the schema tells 7 from "7"."""
        tool = self._tools.get(name, Tool(name))
        typed = {key for key in tool.parameters if "string" not in _types(tool, key)}
        return self._checked(name, {k: as_value(text) if k in typed else text for k, text in texts.items()})


class LineFormat(CallFormat):
    """`name first second`: one call, on the first line. The last parameter takes the rest of it."""

    def __init__(
        self, tools: Sequence[Tool], *, accepts_text: bool = False, hidden: Sequence[Tool] = ()
    ) -> None:
        super().__init__(tools, accepts_text=accepts_text, hidden=hidden)
        self.example = f"{' or '.join(map(usage, tools))}."

    def schemas(self) -> list[dict[str, Any]]:
        return []

    def write(self, call: ToolCall) -> str:
        tool = self._tools.get(call.name)
        names = [name for name in (tool.parameters if tool else call.arguments) if name in call.arguments]
        words = [as_text(call.arguments[name]) for name in names]
        quoted = [json.dumps(w, ensure_ascii=False) if len(w.split()) != 1 else w for w in words[:-1]]
        return " ".join([call.name, *quoted, *words[-1:]])

    def _find(self, text: str) -> list[ToolCall | BadCall]:
        if not (words := text.split(maxsplit=1)):
            return []
        if (tool := self._tools.get(words[0])) is None:
            return [] if self._accepts_text else [BadCall("unknown_tool", f"Reply with {self.example}")]
        rest = text.strip().removeprefix(tool.name)
        rest = (rest if tool.multiline else rest.partition("\n")[0]).strip()
        texts = {}
        for index, name in enumerate(tool.parameters, 1):
            if word := re.match(r".+" if index == len(tool.parameters) else r'"([^"]*)"|\S+', rest, re.S):
                texts[name], rest = word[word.lastindex or 0], rest[word.end() :].lstrip()
        call = self._from_texts(tool.name, texts)
        if rest or isinstance(call, BadCall):
            return [BadCall("bad_arguments", f"Reply with {usage(tool)}.")]
        return [call]


class HermesFormat(CallFormat):
    """JSON between <tool_call> tags, as Qwen and Hermes models write it."""

    example = 'a call: <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>\n{as_text({'name': call.name, 'arguments': dict(call.arguments)})}\n</tool_call>"

    def text_before_calls(self, text: str) -> str:
        return text.partition("<tool_call>")[0].strip()

    def _find(self, text: str) -> list[ToolCall | BadCall]:
        blocks = [block.partition("</tool_call>") for block in text.split("<tool_call>")[1:]]
        return [
            self._read(body) if closed else BadCall("bad_json", "End the call with </tool_call>.")
            for body, closed, _ in blocks
        ]

    def _read(self, body: str) -> ToolCall | BadCall:
        try:
            call = json.loads(body)
        except (ValueError, RecursionError) as error:
            return BadCall("bad_json", f"The call is not valid JSON: {error}.")
        call = call if isinstance(call, dict) else {}
        return self._checked(call.get("name"), call.get("arguments", {}))


class XmlFormat(HermesFormat):
    """<function=...> and <parameter=...> between the same tags, as Qwen3-Coder and Qwen3.5 write it."""

    example = (
        "a call: <tool_call>\n<function=NAME>\n<parameter=NAME>\n...\n</parameter>\n</function>\n</tool_call>"
    )

    def write(self, call: ToolCall) -> str:
        values = "".join(f"<parameter={k}>\n{as_text(v)}\n</parameter>\n" for k, v in call.arguments.items())
        return f"<tool_call>\n<function={call.name}>\n{values}</function>\n</tool_call>"

    def _read(self, body: str) -> ToolCall | BadCall:
        if not (name := re.search(r"<function=([^<>]*)>", body)):
            return self._checked(None, {})
        pairs = [block.partition("</parameter>")[0].partition(">") for block in body.split("<parameter=")[1:]]
        return self._from_texts(name[1], {k: v.removeprefix("\n").removesuffix("\n") for k, _, v in pairs})


class LlamaFormat(CallFormat):
    """A reply that is nothing but JSON objects, as Llama 3.1 and later write it."""

    example = 'a call: {"name": ..., "parameters": {...}}'

    def write(self, call: ToolCall) -> str:
        return as_text({"name": call.name, "parameters": dict(call.arguments)})

    def _find(self, text: str) -> list[ToolCall | BadCall]:
        rest, calls = text.strip().removeprefix("<|python_tag|>").lstrip(), []
        while rest.startswith("{"):
            try:
                call, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError) as error:
                return [BadCall("bad_json", f"The call is not valid JSON: {error}.")]
            calls.append(self._checked(call.get("name"), call.get("parameters", call.get("arguments", {}))))
            rest = rest[end:].lstrip(" \n;,")
        return calls


FORMATS: dict[str, type[CallFormat]] = {
    "line": LineFormat,
    "hermes": HermesFormat,
    "xml": XmlFormat,
    "llama": LlamaFormat,
}


def usage(tool: Tool) -> str:
    names = [f"[{name.upper()}]" if name in tool.optional else name.upper() for name in tool.parameters]
    return " ".join([tool.name, *names])


def as_reply(move: Move, calls: CallFormat | None) -> str:
    if isinstance(move, str):
        return move
    return (calls or LineFormat(())).write(move)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def typed(value: Any, tool: Tool, parameter: str) -> Any:
    """A database's cell as an argument: it has no lists, and no truth values."""
    types = _types(tool, parameter)
    if isinstance(value, str) and "string" not in types:
        return as_value(value)
    return bool(value) if "boolean" in types and value in (0, 1) else _fitted(value, types)


def _types(tool: Tool, parameter: str) -> list[Any]:
    schema = tool.schema_of(parameter)
    return [option.get("type") for option in schema.get("anyOf", [schema])]


def _fitted(value: Any, types: list[Any]) -> Any:
    """Text where nothing else will do, as models often write 7 for "7"."""
    takes_only_text = types == ["string"] or (types == ["string", "null"] and value is not None)
    return as_text(value) if takes_only_text else value


def _schema(tool: Tool) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {name: tool.schema_of(name) for name in tool.parameters},
        "required": [name for name in tool.parameters if name not in tool.optional],
    }
    return {"name": tool.name, "description": tool.description, "parameters": parameters}
