"""A request of OpenAI's Responses API, and the chat request that it amounts to."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from sapwood.chat.openai_message import ApiModel, JoinedText
from sapwood.proxy.apis.exchange import Json
from sapwood.proxy.requests import (
    ChatRequest,
    FunctionDefinition,
    Temperature,
    TokenCount,
    chat_request,
)

_NOTHING_IS_STORED = "this server stores nothing, so send the whole conversation and its prompt in input"


class MessageItem(ApiModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: JoinedText


class CallItem(ApiModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = "{}"


class CallOutputItem(ApiModel):
    type: Literal["function_call_output"]
    call_id: str
    output: JoinedText = ""


class ReasoningItem(ApiModel):
    type: Literal["reasoning"]
    content: JoinedText = ""


InputItem = Annotated[MessageItem | CallItem | CallOutputItem | ReasoningItem, Field(discriminator="type")]


class FlatFunction(FunctionDefinition):
    """A function in `tools` or `tool_choice`, where this API does not nest it."""

    type: Literal["function"]

    def as_definition(self) -> Json:
        return {"function": self.model_dump(exclude_unset=True, exclude={"type"})}


class TextFormat(ApiModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(default=None, alias="schema")


class TextOptions(ApiModel):
    format: TextFormat = TextFormat()


class ResponsesRequest(ApiModel):
    """The body of a request for a response."""

    # These come first, since the first problem is the one that is reported.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0

    input: tuple[InputItem, ...]
    instructions: str | None = None
    model: str = "sapwood"
    tools: tuple[FlatFunction, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | FlatFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    max_output_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    stream: bool = False

    @field_validator("previous_response_id", "conversation", "prompt")
    @classmethod
    def _refuse_stored_state(cls, _: Any) -> None:
        raise ValueError(_NOTHING_IS_STORED)

    @field_validator("input", mode="before")
    @classmethod
    def _spell_out_messages(cls, items: Any) -> Any:
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            return items
        return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]

    @field_validator("tools", mode="before")
    @classmethod
    def _refuse_other_tools(cls, tools: Any) -> Any:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type", "function") != "function":
                raise ValueError(f"only functions are served, so give {tool['type']} as one")
        return tools

    def as_chat(self) -> ChatRequest:
        choice = self.tool_choice
        text_format = self.text.format
        return chat_request(
            model=self.model,
            messages=self._messages(),
            tools=[tool.as_definition() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else choice.as_definition(),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format={"type": text_format.type, "json_schema": {"schema": text_format.schema_}},
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            stream=self.stream,
        )

    def _messages(self) -> list[Json]:
        """The items as messages. A reply's reasoning, text and calls are several items, and one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            last = messages[-1] if messages else {}
            if isinstance(item, CallOutputItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, CallItem):
                if last.get("role") != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif isinstance(item, ReasoningItem):
                if item.content:
                    messages.append({"role": "assistant", "content": "", "reasoning_content": item.content})
            else:
                is_only_reasoning = "reasoning_content" in last and not last["content"]
                if item.role == "assistant" and ("tool_calls" in last or is_only_reasoning):
                    last["content"] += item.content
                else:
                    messages.append({"role": item.role, "content": item.content})
        return messages
