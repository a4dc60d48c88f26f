"""A request of Anthropic's Messages API, and the chat request that it amounts to."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from sapwood.chat.openai_message import ApiModel, JoinedText
from sapwood.proxy.apis.exchange import Json
from sapwood.proxy.requests import (
    ChatRequest,
    FunctionDefinition,
    StopStrings,
    Temperature,
    TokenCount,
    chat_request,
)


class TextBlock(ApiModel):
    type: Literal["text"]
    text: str


class ToolUseBlock(ApiModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)

    def as_call(self) -> Json:
        return {"id": self.id, "function": {"name": self.name, "arguments": json.dumps(self.input)}}


class ToolResultBlock(ApiModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: JoinedText = ""

    def as_message(self) -> Json:
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": self.content}


class ThinkingBlock(ApiModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


ContentBlock = Annotated[
    TextBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock, Field(discriminator="type")
]


class BlockMessage(ApiModel):
    role: Literal["system", "user", "assistant"]
    content: tuple[ContentBlock, ...]

    @field_validator("content", mode="before")
    @classmethod
    def _accept_text(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def as_messages(self) -> list[Json]:
        """A message for each result, and then one for the text and the calls."""
        results = [block.as_message() for block in self.content if isinstance(block, ToolResultBlock)]
        calls = [block.as_call() for block in self.content if isinstance(block, ToolUseBlock)]
        text = "\n".join(block.text for block in self.content if isinstance(block, TextBlock))
        if results and not text:
            return results
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, ThinkingBlock))
        message = {"role": self.role, "content": text, "tool_calls": calls, "reasoning_content": reasoning}
        return [*results, message]


class ClientTool(FunctionDefinition):
    """A tool that the agent runs itself."""

    parameters: Json = Field(alias="input_schema")

    @model_validator(mode="before")
    @classmethod
    def _refuse_built_in_tools(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            raise ValueError(f"only tools with an input_schema are served, so give {tool['type']} as one")
        return tool


class ToolChoiceOptions(ApiModel):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _name_a_chosen_tool(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self

    def as_chat(self) -> Json | str:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class OutputFormat(ApiModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")

    def as_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


class OutputConfig(ApiModel):
    format: OutputFormat | None = None


class ThinkingOptions(ApiModel):
    type: str = "disabled"


class MessagesRequest(ApiModel):
    """The body of a request for a message, or for the count of its tokens."""

    messages: tuple[BlockMessage, ...]
    system: JoinedText = ""
    model: str = "sapwood"
    tools: tuple[ClientTool, ...] = ()
    tool_choice: ToolChoiceOptions = ToolChoiceOptions()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where earlier clients put `output_config.format`
    thinking: ThinkingOptions = ThinkingOptions()
    max_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    stop_sequences: StopStrings = ()
    stream: bool = False

    @field_validator("messages")
    @classmethod
    def _refuse_prefill(cls, messages: tuple[BlockMessage, ...]) -> tuple[BlockMessage, ...]:
        if messages and messages[-1].role == "assistant":
            raise ValueError("a reply cannot be begun for the model, so end with a message of the user")
        return messages

    def as_chat(self) -> ChatRequest:
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for message in self.messages:
            messages += message.as_messages()
        output_format = self.output_config.format or self.output_format
        return chat_request(
            model=self.model,
            messages=messages,
            tools=[{"function": tool.model_dump(exclude_unset=True)} for tool in self.tools],
            tool_choice=self.tool_choice.as_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=output_format.as_chat() if output_format else None,
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            stop=self.stop_sequences,
            stream=self.stream,
        )
