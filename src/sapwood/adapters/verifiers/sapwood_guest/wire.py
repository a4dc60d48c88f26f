"""What Sapwood and the guest tell each other, a line of JSON at a time."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

MAX_LINE_BYTES = 64 << 20
Json = dict[str, Any]


@dataclass(frozen=True)
class Job:
    id: str
    config: Json
    size: int | None
    secret: str  # which opens an episode

    @property
    def module(self) -> str:
        """An id may be the hub's, as in owner/my-env@1.0."""
        return self.id.rpartition("/")[2].partition("@")[0].replace("-", "_")


@dataclass(frozen=True)
class Ready:
    port: int
    tasks: list[Json]
    held_out: int  # how many of them, at the end
    tools: list[Json]


@dataclass(frozen=True)
class Begin:
    secret: str
    task: int


@dataclass(frozen=True)
class Ask:
    """The environment waits for the model. `messages`, in OpenAI's form, are new since its last reply."""

    messages: list[Json]


@dataclass(frozen=True)
class Reply:
    text: str
    with_reasoning: str
    calls: list[Json]  # each a name and arguments


@dataclass(frozen=True)
class Stop:
    """In the place of a reply: score the episode as it stands."""


@dataclass(frozen=True)
class Verdict:
    reward: float
    parts: Mapping[str, float] = field(default_factory=dict)  # before their weights, where those are positive


@dataclass(frozen=True)
class Fault:
    cause: str
    in_scoring: bool = False


class Unfit(Exception):
    """The environment cannot be played as it is. The message says what to do."""


# From a conversation and its tools to the assistant's message, all in OpenAI's form. None means `Stop`.
Model = Callable[[list[Json], list[Json]], Awaitable[Json | None]]


class Loaded(Protocol):
    """An environment, by either of the package's interfaces."""

    tasks: list[Json]
    held_out: int
    reads_reasoning: bool

    async def play(self, task: int, model: Model) -> Verdict | Fault: ...


_KINDS = {kind.__name__: kind for kind in (Job, Ready, Begin, Ask, Reply, Stop, Verdict, Fault)}


def encoded(record: object) -> bytes:
    return json.dumps([type(record).__name__, vars(record)], default=_plain).encode() + b"\n"


def decoded(line: bytes) -> Any:
    kind, fields = json.loads(line)
    return _KINDS[kind](**fields)


def completion(message: Json) -> Json:
    reason = "tool_calls" if message.get("tool_calls") else "stop"
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {
        "id": "sapwood",
        "object": "chat.completion",
        "created": 0,
        "model": "policy",
        "choices": [choice],
    }


def described(error: BaseException) -> str:
    """By its first cause, which the package wraps in errors that say less."""
    if error.__cause__:
        return described(error.__cause__)
    return str(error) if isinstance(error, Unfit) else f"{type(error).__name__}: {error}"


def _plain(value: Any) -> Any:
    """The same in every run, which the address in an object's `repr` is not."""
    return type(value).__name__ if " at 0x" in (text := str(value)) else text
