"""Which tool-call format a model was trained on, found by having its template write a call."""

from typing import Any

import jinja2

from sapwood.chat.calls import FORMATS, HermesFormat, LineFormat
from sapwood.core.env import Tool, ToolCall

_TOOL = Tool("look_up", "Finds the meaning of a word.", {"word": "The word."})
_CALL = ToolCall("look_up", {"word": "sapwood"})


def native_format(tokenizer: Any) -> str:
    """The name of the format in which the template writes calls. It is `line` if that shows no tools."""
    call = {"id": "call00001", "type": "function", "function": vars(_CALL)}
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    schemas = HermesFormat([_TOOL]).schemas()
    try:
        text = tokenizer.apply_chat_template(messages, tools=schemas, tokenize=False)
    except (jinja2.TemplateError, TypeError, ValueError):
        return "line"
    if _TOOL.description in text:
        for name, format_class in FORMATS.items():
            if format_class is not LineFormat and format_class([_TOOL]).write(_CALL) in text:
                return name
    return "line"
