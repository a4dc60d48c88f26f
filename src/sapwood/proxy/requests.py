"""The requests that a client may send, and the errors with which the others are refused."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from sapwood.chat.openai_message import ApiModel, ChatMessage, ChatToolCall, JoinedText
from sapwood.core.env import Tool

MAX_ERROR_CHARACTERS = 500  # an error may quote the request
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

Body = TypeVar("Body", bound=ApiModel)

TokenCount = Annotated[int, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
StopStrings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=16)]


class ApiError(Exception):
    """A refusal, which the client gets as an HTTP status and an error in OpenAI's shape."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}


class ParametersSchema(ApiModel):
    """The part of a function's JSON schema that calls are checked against."""

    properties: dict[str, dict[str, Any] | bool] = Field(default_factory=dict)
    required: tuple[str, ...] = ()
    additional_properties: Any = Field(default=False, alias="additionalProperties")
    pattern_properties: Any = Field(default=None, alias="patternProperties")

    @property
    def is_open(self) -> bool:
        return self.additional_properties is not False or bool(self.pattern_properties)


def referred_to(reference: str, document: Mapping[str, Any]) -> Any:
    found: Any = document
    for key in reference.removeprefix("#/").split("/"):
        found = found.get(key) if isinstance(found, Mapping) else None
    return found


def _with_root_resolved(schema: dict[str, Any]) -> dict[str, Any]:
    """Pydantic puts a model that refers to itself behind a reference."""
    target = referred_to(str(schema.get("$ref")), schema)
    if not isinstance(target, dict):
        return schema
    return {key: value for key, value in schema.items() if key != "$ref"} | target


class FunctionDefinition(ApiModel):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)  # kept whole, to be shown as it came

    @field_validator("parameters")
    @classmethod
    def _check_schema(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        properties = ParametersSchema.model_validate(_with_root_resolved(parameters)).properties
        for name, schema in properties.items():
            options = schema.get("anyOf", []) if isinstance(schema, dict) else []
            if not (isinstance(options, list) and all(isinstance(option, dict) for option in options)):
                raise ValueError(f"the anyOf of {name} must be a list of schemas")
        return parameters

    @property
    def arguments_schema(self) -> dict[str, Any]:
        return _with_root_resolved(self.parameters)

    def as_tool(self) -> Tool:
        parameters = ParametersSchema.model_validate(self.arguments_schema)
        # JSON schema allows true or false in the place of a schema.
        schemas = {
            name: {} if isinstance(schema, bool) else schema for name, schema in parameters.properties.items()
        }
        optional = set(schemas) - set(parameters.required)
        return Tool(self.name, self.description, schemas, optional, _is_open=parameters.is_open)


class ToolDefinition(ApiModel):
    """An entry of a request's `tools`."""

    type: Literal["function"] = "function"
    function: FunctionDefinition


class StreamOptions(ApiModel):
    include_usage: bool = False


class NamedSchema(ApiModel):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(ApiModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema()

    @model_validator(mode="after")
    def _have_a_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema.schema_ is None:
            raise ValueError("the type json_schema needs a schema")
        return self


class IdentifiedCall(ChatToolCall):
    id: str = ""


class RequestMessage(ChatMessage):
    """A message with the ids that pair a result with its call."""

    content: JoinedText = ""
    tool_calls: tuple[IdentifiedCall, ...] = ()
    tool_call_id: str = ""
    reasoning_content: str = ""


class ChatRequest(ApiModel):
    """The body of a request for a chat completion. Those of the other APIs are translated into it."""

    messages: tuple[RequestMessage, ...]
    model: str = "sapwood"
    tools: tuple[ToolDefinition, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolDefinition = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Temperature | None = None
    seed: int | None = None
    stop: StopStrings = ()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Other values of these would change the response, so they are refused and not ignored.
    n: Literal[1] = 1
    logprobs: Literal[False] = False

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[FunctionDefinition]:
        """The functions that `tool_choice` lets the reply call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ToolDefinition):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        """The JSON schema that a reply without calls must fit."""
        if self.response_format.type == "json_schema":
            return self.response_format.json_schema.schema_
        return {"type": "object"} if self.response_format.type == "json_object" else None

    @field_validator("messages")
    @classmethod
    def _order_results_as_calls(cls, messages: tuple[RequestMessage, ...]) -> tuple[RequestMessage, ...]:
        """The model sees no ids, so only the order tells it which result answers which call."""
        ordered: list[RequestMessage] = []
        for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
            calls = ordered[-1].tool_calls if is_result and ordered else ()
            places = {call.id: place for place, call in enumerate(calls)}
            ordered += sorted(run, key=lambda message: places.get(message.tool_call_id, len(calls)))
        return tuple(ordered)

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _have_something_to_answer(self) -> Self:
        if all(message.speaker == "system" for message in self.messages):
            raise ValueError("messages needs one from the user")
        return self

    @model_validator(mode="after")
    def _have_the_chosen_tool(self) -> Self:
        if self.must_call and not self.callable_functions:
            raise ValueError("tool_choice asks for a call of a tool that is not among the tools")
        return self


def parse_body(kind: type[Body], data: bytes) -> Body:
    """Read a request's JSON, or raise an `ApiError` that names its first problem."""
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise _refusal(error) from None


def chat_request(**fields: Any) -> ChatRequest:
    """Make the chat request that another API's amounts to, or raise as `parse_body` does."""
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    problem = error.errors()[0]
    param = ".".join(map(str, problem["loc"])) or None
    code = "invalid_json" if problem["type"] == "json_invalid" else "invalid_value"
    cause = problem["msg"].removeprefix("Value error, ")
    message = f"{param or 'The body'}: {cause}."
    return ApiError(400, code, message[:MAX_ERROR_CHARACTERS], param)
