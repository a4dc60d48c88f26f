"""The requests that a client may send, and the errors with which the others are refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, field_validator, model_validator

from sapwood.chat.openai_message import ApiModel, ChatMessage
from sapwood.core.env import Tool

MAX_ERROR_CHARACTERS = 500  # an error may quote the request
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}

Body = TypeVar("Body", bound=ApiModel)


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


class FunctionDefinition(ApiModel):
    """A function that the model may call."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)  # kept whole, to be shown as it came

    @field_validator("parameters")
    @classmethod
    def _check_schema(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        for name, schema in ParametersSchema.model_validate(parameters).properties.items():
            options = schema.get("anyOf", []) if isinstance(schema, dict) else []
            if not (isinstance(options, list) and all(isinstance(option, dict) for option in options)):
                raise ValueError(f"the anyOf of {name} must be a list of schemas")
        return parameters

    def as_tool(self) -> Tool:
        parameters = ParametersSchema.model_validate(self.parameters)
        # JSON schema allows true or false in the place of a schema.
        schemas = {
            name: {} if isinstance(schema, bool) else schema for name, schema in parameters.properties.items()
        }
        optional = set(schemas) - set(parameters.required)
        return Tool(self.name, self.description, schemas, optional)


class ToolDefinition(ApiModel):
    """An entry of a request's `tools`."""

    type: Literal["function"] = "function"
    function: FunctionDefinition


class StreamOptions(ApiModel):
    include_usage: bool = False


class TextResponseFormat(ApiModel):
    type: Literal["text"]


class ChatRequest(ApiModel):
    """The body of a request for a chat completion."""

    messages: tuple[ChatMessage, ...]
    model: str = "sapwood"
    tools: tuple[ToolDefinition, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | ToolDefinition = "auto"
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=16)] = ()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Other values of these would change the response, so they are refused and not ignored.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    response_format: TextResponseFormat | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_single_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _have_something_to_answer(self) -> Self:
        if all(message.speaker == "system" for message in self.messages):
            raise ValueError("messages needs one from the user")
        return self


def parse_body(kind: type[Body], data: bytes) -> Body:
    """Read a request's JSON, or raise an `ApiError` that names its first problem."""
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        code = "invalid_json" if problem["type"] == "json_invalid" else "invalid_value"
        cause = problem["msg"].removeprefix("Value error, ")
        message = f"{param or 'The body'}: {cause}."
        raise ApiError(400, code, message[:MAX_ERROR_CHARACTERS], param) from None
