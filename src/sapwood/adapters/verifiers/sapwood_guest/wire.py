"""What Sapwood and the guest tell each other, a line of JSON at a time."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

MAX_LINE_BYTES = 64 << 20
Json = dict[str, Any]


@dataclass(frozen=True)
class GuestRequest:
    """Sapwood's first message: which environment to load."""

    id: str
    config: Json
    size: int | None
    secret: str  # a connection must give it to begin an episode

    @property
    def module(self) -> str:
        """The name of the environment's module. Its id may be the hub's, as in owner/my-env@1.0."""
        return self.id.rpartition("/")[2].partition("@")[0].replace("-", "_")


@dataclass(frozen=True)
class GuestReady:
    """The environment has loaded, and takes a connection for each episode at `port`."""

    port: int
    tasks: list[Json]
    held_out: int  # how many of them, at the end
    tools: list[Json]


@dataclass(frozen=True)
class BeginEpisode:
    """The first message of a connection. `task` is an index of `GuestReady.tasks`."""

    secret: str
    task: int


@dataclass(frozen=True)
class AssistantRequest:
    """The environment waits for the model. `messages`, in OpenAI's form, are new since its last reply."""

    messages: list[Json]


@dataclass(frozen=True)
class AssistantReply:
    """What the model has replied to a `AssistantRequest`."""

    text: str
    with_reasoning: str
    calls: list[Json]  # each a name and arguments


@dataclass(frozen=True)
class StopEpisode:
    """In the place of a reply: score the episode as it stands."""


@dataclass(frozen=True)
class EpisodeScore:
    """The package's reward for a finished episode."""

    reward: float
    parts: Mapping[str, float] = field(default_factory=dict)  # before their weights, where those are positive


@dataclass(frozen=True)
class EnvFailure:
    """The environment has failed, so the episode has no score."""

    cause: str
    in_scoring: bool = False


class UnsupportedEnv(Exception):
    """The environment cannot be played as it is. The message says what to do."""


# From a conversation and its tools to the assistant's message, in OpenAI's form, or None to stop.
Model = Callable[[list[Json], list[Json]], Awaitable[Json | None]]


class GuestEnv(Protocol):
    """An environment, by either of the package's interfaces."""

    tasks: list[Json]
    held_out: int
    reads_reasoning: bool

    async def play(self, task: int, model: Model) -> EpisodeScore | EnvFailure: ...


_KINDS = {
    kind.__name__: kind
    for kind in (
        GuestRequest,
        GuestReady,
        BeginEpisode,
        AssistantRequest,
        AssistantReply,
        StopEpisode,
        EpisodeScore,
        EnvFailure,
    )
}


def encode(record: object) -> bytes:
    return json.dumps([type(record).__name__, vars(record)], default=_stable_text).encode() + b"\n"


def decode(line: bytes) -> Any:
    kind, fields = json.loads(line)
    return _KINDS[kind](**fields)


def completion(message: Json) -> Json:
    """Wrap a message as a response of OpenAI's chat API."""
    reason = "tool_calls" if message.get("tool_calls") else "stop"
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {
        "id": "sapwood",
        "object": "chat.completion",
        "created": 0,
        "model": "policy",
        "choices": [choice],
    }


def describe_error(error: BaseException) -> str:
    """Describe an error by its first cause, which the package wraps in errors that say less."""
    if error.__cause__:
        return describe_error(error.__cause__)
    return str(error) if isinstance(error, UnsupportedEnv) else f"{type(error).__name__}: {error}"


def _stable_text(value: Any) -> Any:
    """Return a text that is the same in every run, which the address in an object's `repr` is not."""
    text = str(value)
    return type(value).__name__ if " at 0x" in text else text
