"""What a request allows its reply to be, as a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sapwood.chat.calls import CallFormat, HermesFormat, LineFormat, as_text
from sapwood.chat.template import ChatTemplate
from sapwood.core.env import Tool, ToolCall
from sapwood.core.tree import shared_length
from sapwood.proxy.requests import ChatRequest, FunctionDefinition

_PROBE = {"first": 1, "second": 2}  # arguments, to see where and how a format writes them
_SPACED = (", ", ": ")
_COMPACT = (",", ":")
_WORD_OR_QUOTED = r'/[^\s"]+|"[^"\n]*"/'
_REST_OF_LINE = r"/\S[^\n]*/"
# The lexer takes the longest match and never goes back. A call that begins as JSON does must therefore be cut
# where JSON is, or it would shut out the JSON of a reply.
_JSON_LEXEME = re.compile(r'("[^"]*"|[{}]|[:,] )')
_ANY_TEXT = r"/(?s:.+)/"


@dataclass(frozen=True)
class ReplyGrammar:
    """The replies that a request allows."""

    lark: str
    has_schema: bool  # whether the reply may be JSON, and not only a call
    open_calls: tuple[str, ...]  # after one of these beginnings of a call, the model writes freely


class GrammarWriter:
    """Writes the grammar of one request. `is_control` tells the tokens that no text of a grammar matches."""

    def __init__(
        self, template: ChatTemplate, call_format: CallFormat, is_control: Callable[[int], bool]
    ) -> None:
        self._template = template
        self._format = call_format
        self._is_control = is_control
        self._rules: list[str] = []
        self._open_calls: list[str] = []

    def write(self, request: ChatRequest) -> ReplyGrammar:
        options = []
        if functions := request.callable_functions:
            call = self._rule(" | ".join(map(self._call, functions)))
            has_many = request.parallel_tool_calls and isinstance(request.tool_choice, str)
            can_repeat = has_many and isinstance(self._format, HermesFormat)
            options.append(rf'{call} ("\n" {call})*' if can_repeat else call)
        schema = None if request.must_call else request.reply_schema
        if schema is not None:
            options.append(self._json(schema, _SPACED, lenient=False))
        start = f"start: {self._literal(self._template.reply_prefix)} ({' | '.join(options)})"
        return ReplyGrammar("\n".join([start, *self._rules]), schema is not None, tuple(self._open_calls))

    def _call(self, function: FunctionDefinition) -> str:
        tool = function.as_tool()
        if isinstance(self._format, LineFormat):
            return self._line_call(tool, function.parameters)
        # Any other format shows its syntax by writing a call.
        text = self._format.write(ToolCall(tool.name, _PROBE))
        for separators in (_SPACED, _COMPACT):
            before, found, after = text.partition(json.dumps(_PROBE, separators=separators))
            if found:
                schema = function.parameters | {"type": "object", "additionalProperties": False}
                arguments = self._json(schema, separators, lenient=True)
                return f"{self._literal(before)} {arguments} {self._literal(after)}"
        return " | ".join(self._open_call(tool))

    def _line_call(self, tool: Tool, schema: Mapping[str, Any]) -> str:
        """The arguments go by position, so only the last ones can be left out."""
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        arguments = ""
        may_end = True
        for name in reversed(list(tool.parameters)):
            value = self._line_value(tool.schema_of(name), definitions, is_last=not arguments)
            may_end = may_end and name in tool.optional
            rule = self._rule(f'" " {value} {arguments}')
            arguments = f"{rule}?" if may_end else rule
        return f"{self._literal(tool.name)} {arguments}"

    def _line_value(self, schema: Mapping[str, Any], definitions: dict[str, Any], *, is_last: bool) -> str:
        choices = schema.get("enum")
        if choices and isinstance(choices, list):
            texts = [as_text(choice) for choice in choices]
            written = [text if is_last or len(text.split()) == 1 else f'"{text}"' for text in texts]
            return f"({' | '.join(map(_quoted, written))})"
        if schema.get("type") in ("integer", "number", "boolean", "array", "object"):
            return self._json({**definitions, **schema}, _COMPACT, lenient=True)
        return _REST_OF_LINE if is_last else _WORD_OR_QUOTED

    def _open_call(self, tool: Tool) -> Iterator[str]:
        """For a format whose arguments are not JSON: the text with which all of the tool's calls begin."""
        if set(tool.parameters) <= set(tool.optional):
            yield self._literal(self._format.write(ToolCall(tool.name, {})))
        calls = [ToolCall(tool.name, {name: value}) for name in tool.parameters for value in ("a", 1)]
        if calls:
            first, *others = map(self._format.write, calls)
            opening = first[: min(shared_length(first, other) for other in others)]
            self._open_calls.append(opening)
            yield f"{self._literal(opening)} {_ANY_TEXT}"

    def _json(self, schema: Mapping[str, Any], separators: Sequence[str], *, lenient: bool) -> str:
        """With `lenient`, a keyword that cannot be enforced is ignored, and otherwise it is an error."""
        # The spacing is fixed, as a model that may write any whitespace can write nothing else.
        options = {
            "whitespace_flexible": False,
            "item_separator": separators[0],
            "key_separator": separators[1],
            "lenient": lenient,
        }
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _literal(self, text: str) -> str:
        parts = []
        for are_controls, ids in itertools.groupby(self._template.encode(text), self._is_control):
            if are_controls:
                parts += [f"<[{token}]>" for token in ids]
            else:
                lexemes = _JSON_LEXEME.split(self._template.decode(list(ids)))
                parts += map(_quoted, filter(None, lexemes))
        return " ".join(parts)

    def _rule(self, body: str) -> str:
        """Add a rule, and return its name."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
