"""How a harness speaks to a model, whether by token ids or through an endpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sapwood.core.episode import Branch, Score, Turn
from sapwood.core.message import Message


@dataclass(frozen=True)
class Fork:
    """Where to take up an earlier episode."""

    branch: Branch
    turns: Sequence[Turn]  # all of that episode's
    env_seed: int
    snapshot: object | None  # without one, the turns are replayed


@dataclass
class Trace:
    """An episode in the making. The harness fills it in, so it outlives a failure."""

    seed: int
    temperature: float
    turns: list[Turn] = field(default_factory=list)
    unseen: tuple[Message, ...] = ()  # the observation that no turn has answered yet
    fork: Fork | None = None
    snapshots: dict[int, object] | None = None
    group: str = ""
    score: Score | None = None  # if the harness is a user's that scores itself


class Conversation(Protocol):
    out_of_room: bool  # whether the context, and not the token cap, bounded the last reply
    opening: str  # what the template wrote just before it

    async def reply(self, trace: Trace, allowed: Sequence[str]) -> Turn | None:
        """Answer `trace.unseen`, with one of `allowed` if there are any. None if the context is full."""

    def recall(self, turn: Turn) -> None:
        """Go on as if this had just been its reply."""


class Voice(Protocol):
    @property
    def source(self) -> str:
        """Whatever of it shapes the prompt, for the harness's hash."""

    def begin(self) -> Conversation: ...

    def with_token_cap(self, max_tokens: int) -> "Voice": ...

    def shorten(self, text: str, max_tokens: int) -> str: ...
