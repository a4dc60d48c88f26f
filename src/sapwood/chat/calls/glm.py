"""GLM's calls: a name, and then pairs of tagged keys and values."""

import re

from sapwood.chat.calls.base import BadCall, TaggedFormat
from sapwood.chat.calls.values import as_text, as_value_or_literal
from sapwood.core.env import ToolCall

_ARGUMENT = re.compile(r"([^<]*)</arg_key>\s*<arg_value>(.*)</arg_value>\s*", re.DOTALL)


class Glm45Format(TaggedFormat):
    """Each tag on a line of its own, as GLM-4.5 and 4.6 write it."""

    example = "a call: <tool_call>NAME\n<arg_key>NAME</arg_key>\n<arg_value>...</arg_value>\n</tool_call>"
    opening = "<tool_call>"
    closing = "</tool_call>"
    markers = (opening, closing, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    after_prose = "\n"

    def write(self, call: ToolCall) -> str:
        parts = [self.opening + call.name]
        for name, value in call.arguments.items():
            parts += [f"<arg_key>{name}</arg_key>", f"<arg_value>{as_text(value)}</arg_value>"]
        return self.separator.join([*parts, self.closing])

    def _parse_body(self, body: str) -> list[ToolCall | BadCall]:
        name, *blocks = body.split("<arg_key>")
        if len(name.split()) != 1:
            return [self._validate(None, {})]
        texts = {}
        for block in blocks:
            argument = _ARGUMENT.fullmatch(block)
            if argument is None:
                return [self._unreadable()]
            texts[argument[1].strip()] = argument[2]
        return [self._validate_texts(name.strip(), texts, as_value_or_literal)]


class Glm47Format(Glm45Format):
    """The same tags on one line, as GLM-4.7 and later write them."""

    example = Glm45Format.example.replace("\n", "")
    separator = ""
    after_prose = ""
