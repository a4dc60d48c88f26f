"""Qwen's calls, which many other families have taken up."""

import json
import re

from sapwood.chat.calls.base import BadCall, TaggedFormat, invalid_json
from sapwood.chat.calls.values import as_text, as_value_or_literal
from sapwood.core.env import ToolCall


class HermesFormat(TaggedFormat):
    """JSON between <tool_call> tags, as Qwen and Hermes models write it."""

    example = 'a call: <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
    opening = "<tool_call>"
    closing = "</tool_call>"
    markers = (opening, closing)
    after_prose = "\n"

    def write(self, call: ToolCall) -> str:
        body = as_text({"name": call.name, "arguments": dict(call.arguments)})
        return f"<tool_call>\n{body}\n</tool_call>"

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        try:
            call = json.loads(body)
        except (ValueError, RecursionError) as error:
            return [invalid_json(error)]
        if not isinstance(call, dict):
            return [self._validate(None, {})]
        return [self._validate(call.get("name"), call.get("arguments", {}))]


class XmlFormat(HermesFormat):
    """<function=...> and <parameter=...> between the same tags, as Qwen3-Coder and Qwen3.5 write it."""

    example = (
        "a call: <tool_call>\n<function=NAME>\n<parameter=NAME>\n...\n</parameter>\n</function>\n</tool_call>"
    )
    after_prose = "\n\n"

    def write(self, call: ToolCall) -> str:
        parameters = "".join(
            f"<parameter={name}>\n{as_text(value)}\n</parameter>\n" for name, value in call.arguments.items()
        )
        return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        function = re.search(r"<function=([^<>]*)>", body)
        if function is None:
            return [self._validate(None, {})]
        texts = {}
        for block in body.split("<parameter=")[1:]:
            element, _, _ = block.partition("</parameter>")
            name, _, text = element.partition(">")
            texts[name] = text.removeprefix("\n").removesuffix("\n")
        # Some of these templates write True where JSON has true.
        return [self._validate_texts(function[1], texts, as_value_or_literal)]
