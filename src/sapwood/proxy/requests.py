"""What a client may send, and how it is refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from sapwood.core.env import Tool

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Body(BaseModel):
    """Fields that it does not know are ignored, as clients send many."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _take_null_as_unset(cls, values: Any) -> Any:
        return {k: v for k, v in values.items() if v is not None} if isinstance(values, dict) else values


class Called(Body):
    name: str
    arguments: str = "{}"


class Call(Body):
    function: Called


class Said(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[Call, ...] = ()

    @field_validator("content", mode="before")
    @classmethod
    def _join_the_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of the type text are read")
        return "".join(part["text"] for part in content)


class Parameters(Body):
    properties: dict[str, dict[str, Any] | bool] = Field(default_factory=dict)
    required: tuple[str, ...] = ()


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)

    @field_validator("parameters")
    @classmethod
    def _be_a_schema(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        for name, schema in Parameters.model_validate(parameters).properties.items():
            options = schema.get("anyOf", []) if isinstance(schema, dict) else []
            if not (isinstance(options, list) and all(isinstance(option, dict) for option in options)):
                raise ValueError(f"the anyOf of {name} must be a list of schemas")
        return parameters

    def as_tool(self) -> Tool:
        given = Parameters.model_validate(self.parameters)
        schemas = {name: {} if isinstance(s, bool) else s for name, s in given.properties.items()}
        return Tool(self.name, self.description, schemas, set(schemas) - set(given.required))


class Offer(Body):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Body):
    include_usage: bool = False


class PlainText(Body):
    type: Literal["text"]


class ChatRequest(Body):
    messages: tuple[Said, ...]
    model: str = "sapwood"
    tools: tuple[Offer, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | Offer = "auto"
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    seed: int | None = None
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=16)] = ()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These would change the answer, and are not done.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    response_format: PlainText | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_one(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _have_something_to_answer(self) -> Self:
        if all(message.role in ("system", "developer") for message in self.messages):
            raise ValueError("messages needs one from the user")
        return self


B = TypeVar("B", bound=Body)


def read_body(kind: type[B], data: bytes) -> B:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        code = "invalid_json" if problem["type"] == "json_invalid" else "invalid_value"
        cause = problem["msg"].removeprefix("Value error, ")
        raise ApiError(400, code, f"{param or 'The body'}: {cause}."[:500], param) from None
