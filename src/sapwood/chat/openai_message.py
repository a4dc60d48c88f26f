"""OpenAI's chat message, as agents send it and as files of demonstrations hold it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from sapwood.chat.calls import as_value
from sapwood.core.env import ToolCall
from sapwood.core.message import Speaker

Role = Literal["system", "developer", "user", "assistant", "tool"]


def _join_text_parts(separator: str, content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is read, and no images or files")
    return separator.join(part["text"] for part in content)


# A server puts a line break between the parts of a request. A template that is given a file's puts nothing.
JoinedText = Annotated[str, BeforeValidator(lambda content: _join_text_parts("\n", content))]
_ConcatenatedText = Annotated[str, BeforeValidator(lambda content: _join_text_parts("", content))]


class ApiModel(BaseModel):
    """A JSON object of OpenAI's API. Unknown fields are ignored, as clients send many."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class FunctionCall(ApiModel):
    """The name of a function, and its arguments as JSON text."""

    name: str
    arguments: str = "{}"

    def as_tool_call(self) -> ToolCall:
        """The call with its arguments decoded. Anything but a JSON object counts as no arguments."""
        arguments = as_value(self.arguments)
        return ToolCall(self.name, arguments if isinstance(arguments, dict) else {})


class ChatToolCall(ApiModel):
    """An entry of a message's `tool_calls`."""

    function: FunctionCall


class ChatMessage(ApiModel):
    """A message of text, in which tool calls are data."""

    role: Role
    content: _ConcatenatedText = ""
    tool_calls: tuple[ChatToolCall, ...] = ()

    @property
    def speaker(self) -> Speaker:
        """The role as chat templates know it."""
        return "system" if self.role == "developer" else self.role

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The tool calls, with their arguments decoded."""
        return tuple(call.function.as_tool_call() for call in self.tool_calls)
