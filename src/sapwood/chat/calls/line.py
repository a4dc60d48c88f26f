"""The line format, which any model can write and no chat template needs to know."""

import json
import re
from collections.abc import Sequence
from typing import Any

from sapwood.chat.calls.base import BadCall, CallFormat
from sapwood.chat.calls.values import as_text
from sapwood.core.env import Move, Tool, ToolCall

_FIRST_ARGUMENT = re.compile(r'"(?P<quoted>[^"]*)"|\S+')


class LineFormat(CallFormat):
    """`name first second`: one call, on the first line. The last parameter takes the rest of it."""

    def __init__(
        self, tools: Sequence[Tool], *, accepts_text: bool = False, hidden: Sequence[Tool] = ()
    ) -> None:
        super().__init__(tools, accepts_text=accepts_text, hidden=hidden)
        self.example = f"{' or '.join(map(usage, tools))}."

    def schemas(self) -> list[dict[str, Any]]:
        return []  # the system text explains the tools

    def write(self, call: ToolCall) -> str:
        tool = self._tools.get(call.name)
        order = tool.parameters if tool else call.arguments
        texts = [as_text(call.arguments[name]) for name in order if name in call.arguments]
        # The last argument takes the rest of the line, so it needs no quotes.
        quoted = [_quote_unless_one_word(text) for text in texts[:-1]]
        return " ".join([call.name, *quoted, *texts[-1:]])

    def _find_calls(self, text: str) -> list[ToolCall | BadCall]:
        words = text.split(maxsplit=1)
        if not words:
            return []
        tool = self._tools.get(words[0])
        if tool is None:
            return [] if self._accepts_text else [BadCall("unknown_tool", f"Reply with {self.example}")]

        rest = text.strip().removeprefix(tool.name)
        if not tool.multiline:
            rest, _, _ = rest.partition("\n")
        rest = rest.strip()
        texts = {}
        for number, name in enumerate(tool.parameters, 1):
            if not rest:
                break
            if number == len(tool.parameters):
                texts[name] = rest
                rest = ""
            else:
                texts[name], rest = _split_first_argument(rest)
        call = self._validate_texts(tool.name, texts)
        if rest or isinstance(call, BadCall):
            return [BadCall("bad_arguments", f"Reply with {usage(tool)}.")]
        return [call]


def usage(tool: Tool) -> str:
    """How the line format calls a tool, such as `move NAME [NOTE]`."""
    names = [f"[{name.upper()}]" if name in tool.optional else name.upper() for name in tool.parameters]
    return " ".join([tool.name, *names])


def as_reply(move: Move, call_format: CallFormat | None) -> str:
    """A move as a model would write it, by default in the line format."""
    if isinstance(move, str):
        return move
    return (call_format or LineFormat(())).write(move)


def _quote_unless_one_word(text: str) -> str:
    return text if len(text.split()) == 1 else json.dumps(text, ensure_ascii=False)


def _split_first_argument(line: str) -> tuple[str, str]:
    """The word or the quoted text with which a stripped line begins, and the rest of the line."""
    match = _FIRST_ARGUMENT.match(line)
    assert match
    argument = match[0] if match["quoted"] is None else match["quoted"]
    return argument, line[match.end() :].lstrip()
